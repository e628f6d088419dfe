"""The record: recent requests, events, and the last hour of the plots."""

import sqlalchemy as sql
from alembic import op

revision = "record"
down_revision = "responses"


def upgrade() -> None:
    op.create_table(
        "request_pages",
        sql.Column("shelf", sql.String(16), primary_key=True),
        sql.Column("position", sql.BigInteger, primary_key=True),
        sql.Column("oldest", sql.Double, nullable=False),
        sql.Column("newest", sql.Double, nullable=False, index=True),
        sql.Column("longest", sql.Double, nullable=False),
        sql.Column("entries", sql.Text, nullable=False),
    )
    op.create_table(
        "events",
        sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("name", sql.Text, nullable=False, index=True),
        sql.Column("at", sql.Double, nullable=False, index=True),
        sql.Column("kind", sql.String(32), nullable=False),
        sql.Column("event", sql.JSON, nullable=False),
        sql.Column("witnesses", sql.JSON, nullable=False),
    )
    op.create_table(
        "history",
        sql.Column("at", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("point", sql.Text, nullable=False),
    )
