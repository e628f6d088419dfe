"""The SQL database: its tables, and opening it at the newest schema."""

from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sql

from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

TIMEOUT_SECONDS = 10  # to connect, and to wait for a lock
MIGRATION_LOCK = 0x51_01CE  # PostgreSQL's advisory locks have numbers for names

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


def open_database(settings: Settings) -> sql.Engine:
    url = _url(settings)
    try:
        engine = _sqlite(url) if url.get_backend_name() == "sqlite" else _postgresql(url)
        with engine.begin() as connection:
            _migrate(connection)
    except ImportError as error:
        raise SluiceError(
            f"PostgreSQL needs a driver: pip install 'sluice-llm[postgres]'. ({error})"
        ) from error
    except (sql.exc.SQLAlchemyError, alembic.util.CommandError, OSError) as error:
        where = url.set(query={}).render_as_string(hide_password=True)
        raise SluiceError(f"Cannot use the database {where}: {cause_of(error)}") from error
    return engine


def cause_of(error: Exception) -> str:
    """The driver's own words, without the statement."""
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0]


def _url(settings: Settings) -> sql.URL:
    if not settings.database_url:
        return sql.URL.create("sqlite", database=str(settings.data_folder / "sluice.db"))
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
    # A gateway that stalls within a transaction must not keep the control row from the others.
    limit = f"-c idle_in_transaction_session_timeout={TIMEOUT_SECONDS}s"
    options = {"connect_timeout": TIMEOUT_SECONDS, "options": limit}
    options = {name: value for name, value in options.items() if name not in url.query}
    return sql.create_engine(url, pool_pre_ping=True, connect_args=options)


def _sqlite(url: sql.URL) -> sql.Engine:
    Path(str(url.database)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    engine = sql.create_engine(url, connect_args={"timeout": TIMEOUT_SECONDS})

    @sql.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        connection.isolation_level = None  # the driver would begin transactions too late
        # No fsync a commit: it could wait for seconds behind a checkpoint's dirty pages.
        connection.execute("PRAGMA synchronous = NORMAL")
        _use_write_ahead_log(connection)

    @sql.event.listens_for(engine, "begin")
    def lock(connection: sql.Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # SQLite has no FOR UPDATE

    return engine


def _use_write_ahead_log(connection: Any) -> None:
    try:
        connection.execute("PRAGMA journal_mode = WAL")
    except connection.OperationalError as error:
        # This does not wait for a lock. Another gateway is making the same lasting change.
        if "locked" not in str(error):
            raise


def _migrate(connection: sql.Connection) -> None:
    if connection.dialect.name == "postgresql":  # gateways start side by side
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
    config = alembic.config.Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    alembic.command.upgrade(config, "head")
