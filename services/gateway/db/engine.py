"""Opens the SQLite or PostgreSQL database, and migrates it to the newest schema."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import alembic.util
import sqlalchemy as sql

from sluice.services.gateway.db.migrate import migrate
from sluice.shared.errors import SluiceError
from sluice.shared.private_files import make_private, private_file
from sluice.shared.settings import Settings

TIMEOUT_SECONDS = 10  # to connect, and to wait for a lock


def open_database(settings: Settings) -> sql.Engine:
    """Connect to the database, making a SQLite one if need be, and apply the migrations."""
    url = _url(settings)
    try:
        engine = _sqlite(url) if url.get_backend_name() == "sqlite" else _postgresql(url)
        with engine.begin() as connection:
            migrate(connection)
    except ImportError as error:
        raise SluiceError(
            f"PostgreSQL needs a driver: in the clone, pip install '.[postgres]'. ({error})"
        ) from error
    except (sql.exc.SQLAlchemyError, alembic.util.CommandError, OSError) as error:
        raise SluiceError(f"Cannot use the database {name_of(url)}: {cause_of(error)}") from error
    return engine


def sqlite_file(settings: Settings) -> Path | None:
    """The file that `open_database` opens, or makes. None for PostgreSQL."""
    url = _url(settings)
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def read_transaction(engine: sql.Engine) -> AbstractContextManager[sql.Connection]:
    """Begin a transaction that writes nothing, and so waits for no writer."""
    return engine.execution_options(sluice_reading=True).begin()


def durable_transaction(engine: sql.Engine) -> AbstractContextManager[sql.Connection]:
    """Begin a transaction that is fsynced, with all before it. PostgreSQL's all are."""
    return engine.execution_options(sluice_durable=True).begin()


def name_of(url: sql.URL) -> str:
    return url.set(query={}).render_as_string(hide_password=True)


def cause_of(error: Exception) -> str:
    """The driver's error message, without the SQL statement."""
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0]


def _url(settings: Settings) -> sql.URL:
    if not settings.database_url:
        return sql.URL.create("sqlite", database=str(settings.default_database))
    try:
        url = sql.make_url(settings.database_url)
    except (sql.exc.ArgumentError, ValueError):
        url = sql.URL.create("unknown")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise SluiceError(
        "--database-url should look like postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE."
    )


def _postgresql(url: sql.URL) -> sql.Engine:
    """Make an engine that keeps nothing in a session, as PgBouncer may lend one by the transaction.

    So it has no start-up options and no prepared statements.
    """
    options = {} if "connect_timeout" in url.query else {"connect_timeout": TIMEOUT_SECONDS}
    engine = sql.create_engine(
        url, pool_pre_ping=True, connect_args=options | {"prepare_threshold": None}
    )

    @sql.event.listens_for(engine, "begin")
    def limit(connection: sql.Connection) -> None:
        # A gateway that stalls within a transaction must not keep the control row from the others.
        setting = f"idle_in_transaction_session_timeout = '{TIMEOUT_SECONDS}s'"
        connection.exec_driver_sql(f"SET LOCAL {setting}")

    return engine


def _sqlite(url: sql.URL) -> sql.Engine:
    file = Path(str(url.database))
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    private_file(file)  # SQLite gives its mode to the files that it makes beside it
    for suffix in ("-wal", "-shm"):
        make_private(Path(f"{file.resolve()}{suffix}"))
    engine = sql.create_engine(url, connect_args={"timeout": TIMEOUT_SECONDS})

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        connection.isolation_level = None  # the driver would begin transactions too late
        if not connection.execute("PRAGMA page_count").fetchone()[0]:  # only a new one can change
            connection.execute("PRAGMA auto_vacuum = FULL")  # deleting gives the disk back
        _use_write_ahead_log(connection)
        connection.execute("PRAGMA secure_delete = ON")  # overwrite what is deleted

    @sql.event.listens_for(engine, "begin")
    def lock(connection: sql.Connection) -> None:
        options = connection.get_execution_options()
        # No fsync unless asked for: it could wait for seconds behind a checkpoint's dirty pages.
        level = "FULL" if options.get("sluice_durable") else "NORMAL"
        connection.exec_driver_sql(f"PRAGMA synchronous = {level}")
        # SQLite has no FOR UPDATE, so a writer locks it all.
        connection.exec_driver_sql("BEGIN" if options.get("sluice_reading") else "BEGIN IMMEDIATE")

    return engine


def _use_write_ahead_log(connection: Any) -> None:
    try:
        connection.execute("PRAGMA journal_mode = WAL")
    except connection.OperationalError as error:
        # This does not wait for a lock. Another gateway is making the same lasting change.
        if "locked" not in str(error):
            raise
