"""The tables of the gateway's SQL database. A change here needs a script in migrations/."""

import sqlalchemy as sql

METADATA = sql.MetaData()
CONTROL = sql.Table(
    "control",  # one row, which every transaction locks first
    METADATA,
    sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("run", sql.String(32)),  # the `sluice serve` that last started on this database
    sql.Column("state", sql.JSON, nullable=False),  # a Control
    sql.Column("operation", sql.String(32)),  # the one that is running
)
OPERATIONS = sql.Table(
    "operations",
    METADATA,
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


def _counts(*names: str) -> list[sql.Column[int]]:
    return [sql.Column(name, sql.BigInteger, nullable=False, default=0) for name in names]


API_KEYS = sql.Table(
    "api_keys",
    METADATA,
    sql.Column("id", sql.String(32), primary_key=True),  # the `owner` in the tables below
    sql.Column("name", sql.String(64), nullable=False, unique=True),
    sql.Column("digest", sql.String(64), nullable=False, unique=True),
    sql.Column("requests_per_minute", sql.BigInteger),
    sql.Column("tokens_per_minute", sql.BigInteger),
    sql.Column("created_at", sql.BigInteger, nullable=False),
    sql.Column("revoked_at", sql.BigInteger),
)
ACCESS = sql.Table(
    "access",  # one row
    METADATA,
    sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
    # Decides while there is no key. True once one was forgotten, and False once opened on purpose.
    sql.Column("needs_key", sql.Boolean),
)
USAGE = sql.Table(
    "usage",
    METADATA,
    sql.Column("day", sql.Date, primary_key=True),
    sql.Column("owner", sql.String(32), primary_key=True),
    sql.Column("writer", sql.String(64), primary_key=True),  # a gateway's process, or a batch
    *_counts("requests", "prompt_tokens", "cached_tokens", "completion_tokens"),
)
FILES = sql.Table(
    "files",
    METADATA,
    sql.Column("id", sql.String(64), primary_key=True),
    sql.Column("owner", sql.String(32), nullable=False, index=True),
    sql.Column("filename", sql.Text, nullable=False),
    sql.Column("purpose", sql.String(16), nullable=False),
    sql.Column("bytes", sql.BigInteger, nullable=False),
    sql.Column("whole", sql.Boolean, nullable=False),  # not during its upload, nor once deleted
    sql.Column("created_at", sql.BigInteger, nullable=False),
    sql.Column("expires_at", sql.BigInteger, index=True),
)
FILE_PARTS = sql.Table(
    "file_parts",  # a file is its parts in order. In a batch's output, each is one line's answer
    METADATA,
    sql.Column("file", sql.String(64), primary_key=True),
    sql.Column("number", sql.Integer, primary_key=True),
    sql.Column("size", sql.Integer, nullable=False),
    sql.Column("data", sql.LargeBinary, nullable=False),
)
BATCHES = sql.Table(
    "batches",
    METADATA,
    sql.Column("id", sql.String(64), primary_key=True),
    sql.Column("owner", sql.String(32), nullable=False, index=True),
    sql.Column("status", sql.String(16), nullable=False, index=True),
    sql.Column("endpoint", sql.String(64), nullable=False),
    sql.Column("input_file", sql.String(64), nullable=False),
    sql.Column("output_file", sql.String(64), nullable=False),  # in `files` once the batch ends
    sql.Column("error_file", sql.String(64), nullable=False),  # likewise
    sql.Column("output_seconds", sql.Integer),  # how long those two are kept
    sql.Column("metadata", sql.JSON),
    sql.Column("errors", sql.JSON, nullable=False),
    sql.Column("times", sql.JSON, nullable=False),  # when it reached each status
    sql.Column("expires_at", sql.BigInteger, nullable=False),
    *_counts("total", "completed", "failed"),
    *_counts("prompt_tokens", "cached_tokens", "completion_tokens"),
    sql.Column("holder", sql.String(32)),  # of the lease: the one run that may write to it
    sql.Column("held_until", sql.Double, nullable=False),
    sql.Column("bytes", sql.BigInteger, nullable=False, server_default="0"),  # of its answers
    sql.Column("crashes", sql.JSON),  # a Crashes
    sql.Column("reasoning_tokens", sql.BigInteger, nullable=False, server_default="0"),
)
RESPONSES = sql.Table(
    "responses",  # the JSON of each is in `file_parts`, under its id
    METADATA,
    sql.Column("id", sql.String(64), primary_key=True),
    sql.Column("owner", sql.String(32), nullable=False),
    sql.Column("position", sql.BigInteger, nullable=False),  # its owner's bytes before it
    sql.Column("expires_at", sql.BigInteger, nullable=False, index=True),
    sql.Index("ix_responses_owner_position", "owner", "position"),
)
REQUEST_PAGES = sql.Table(
    "request_pages",  # the record of requests; see record/pages.py
    METADATA,
    sql.Column("shelf", sql.String(16), primary_key=True),
    sql.Column("position", sql.BigInteger, primary_key=True),  # the shelf's entries so far
    sql.Column("oldest", sql.Double, nullable=False),  # when its requests began
    sql.Column("newest", sql.Double, nullable=False, index=True),
    sql.Column("longest", sql.Double, nullable=False),  # seconds
    sql.Column("entries", sql.Text, nullable=False),  # a JSON list of RequestEntry
)
EVENTS = sql.Table(
    "events",
    METADATA,
    sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("name", sql.Text, nullable=False, index=True),  # the same for all who see it
    sql.Column("at", sql.Double, nullable=False, index=True),
    sql.Column("kind", sql.String(32), nullable=False),
    sql.Column("event", sql.JSON, nullable=False),  # a ServerEvent
    sql.Column("witnesses", sql.JSON, nullable=False),  # when each process saw it
)
HISTORY = sql.Table(
    "history",
    METADATA,
    sql.Column("at", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("point", sql.Text, nullable=False),  # a Point, as JSON
)
