"""Stored responses, and the reasoning tokens of a batch."""

import sqlalchemy as sql
from alembic import op

revision = "responses"
down_revision = "access"


def upgrade() -> None:
    op.create_table(
        "responses",
        sql.Column("id", sql.String(64), primary_key=True),
        sql.Column("owner", sql.String(32), nullable=False),
        sql.Column("position", sql.BigInteger, nullable=False),
        sql.Column("expires_at", sql.BigInteger, nullable=False, index=True),
    )
    op.create_index("ix_responses_owner_position", "responses", ["owner", "position"])
    op.add_column(
        "batches",
        sql.Column("reasoning_tokens", sql.BigInteger, nullable=False, server_default="0"),
    )
