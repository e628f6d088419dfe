"""Whether a database with no keys is open, and a batch's stored bytes and crash record."""

import sqlalchemy as sql
from alembic import op

revision = "access"
down_revision = "tenants"


def upgrade() -> None:
    op.create_table(
        "access",
        sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("needs_key", sql.Boolean),
    )
    op.execute("INSERT INTO access (id) VALUES (1)")
    op.add_column(
        "batches", sql.Column("bytes", sql.BigInteger, nullable=False, server_default="0")
    )
    op.add_column("batches", sql.Column("crashes", sql.JSON))
    op.execute(
        "UPDATE batches SET bytes = (SELECT coalesce(sum(size), 0) FROM file_parts"
        " WHERE file IN (batches.output_file, batches.error_file))"
        " WHERE status IN ('in_progress', 'cancelling')"
    )
