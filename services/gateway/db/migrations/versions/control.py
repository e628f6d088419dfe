"""Control state, and the log of operations."""

import sqlalchemy as sql
from alembic import op

revision = "control"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "control",
        sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("run", sql.String(32)),
        sql.Column("state", sql.JSON, nullable=False),
        sql.Column("operation", sql.String(32)),
    )
    op.create_table(
        "operations",
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("id", sql.String(32), nullable=False, unique=True),
        sql.Column("kind", sql.String(32), nullable=False),
        sql.Column("arguments", sql.JSON, nullable=False),
        sql.Column("owner", sql.String(32), nullable=False),
        sql.Column("state", sql.String(16), nullable=False),
        sql.Column("error", sql.Text),
        sql.Column("started_at", sql.Double, nullable=False),
        sql.Column("finished_at", sql.Double),
    )
