"""Keys, their usage, and their files and batches."""

import sqlalchemy as sql
from alembic import op

revision = "tenants"
down_revision = "control"


def upgrade() -> None:
    op.create_table(
        "api_keys",
        sql.Column("id", sql.String(32), primary_key=True),
        sql.Column("name", sql.String(64), nullable=False, unique=True),
        sql.Column("digest", sql.String(64), nullable=False, unique=True),
        sql.Column("requests_per_minute", sql.BigInteger),
        sql.Column("tokens_per_minute", sql.BigInteger),
        sql.Column("created_at", sql.BigInteger, nullable=False),
        sql.Column("revoked_at", sql.BigInteger),
    )
    op.create_table(
        "usage",
        sql.Column("day", sql.Date, primary_key=True),
        sql.Column("owner", sql.String(32), primary_key=True),
        sql.Column("writer", sql.String(64), primary_key=True),
        *_counts("requests", "prompt_tokens", "cached_tokens", "completion_tokens"),
    )
    op.create_table(
        "files",
        sql.Column("id", sql.String(64), primary_key=True),
        sql.Column("owner", sql.String(32), nullable=False, index=True),
        sql.Column("filename", sql.Text, nullable=False),
        sql.Column("purpose", sql.String(16), nullable=False),
        sql.Column("bytes", sql.BigInteger, nullable=False),
        sql.Column("whole", sql.Boolean, nullable=False),
        sql.Column("created_at", sql.BigInteger, nullable=False),
        sql.Column("expires_at", sql.BigInteger, index=True),
    )
    op.create_table(
        "file_parts",
        sql.Column("file", sql.String(64), primary_key=True),
        sql.Column("number", sql.Integer, primary_key=True),
        sql.Column("size", sql.Integer, nullable=False),
        sql.Column("data", sql.LargeBinary, nullable=False),
    )
    op.create_table(
        "batches",
        sql.Column("id", sql.String(64), primary_key=True),
        sql.Column("owner", sql.String(32), nullable=False, index=True),
        sql.Column("status", sql.String(16), nullable=False, index=True),
        sql.Column("endpoint", sql.String(64), nullable=False),
        sql.Column("input_file", sql.String(64), nullable=False),
        sql.Column("output_file", sql.String(64), nullable=False),
        sql.Column("error_file", sql.String(64), nullable=False),
        sql.Column("output_seconds", sql.Integer),
        sql.Column("metadata", sql.JSON),
        sql.Column("errors", sql.JSON, nullable=False),
        sql.Column("times", sql.JSON, nullable=False),
        sql.Column("expires_at", sql.BigInteger, nullable=False),
        *_counts("total", "completed", "failed"),
        *_counts("prompt_tokens", "cached_tokens", "completion_tokens"),
        sql.Column("holder", sql.String(32)),
        sql.Column("held_until", sql.Double, nullable=False),
    )


def _counts(*names: str) -> list[sql.Column[int]]:
    return [sql.Column(name, sql.BigInteger, nullable=False) for name in names]
