"""Brings a database to the newest schema, in a way that older gateways can go on using.

A migration only adds tables, indexes and optional columns (docs/contributing.md). Two tables of one
row tell a gateway where it stands:

    sluice_revision   the last migration that has run, which a gateway need not know
    sluice_schema     the oldest one that a gateway must know, or it does not start
"""

import logging
from pathlib import Path

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sql
from alembic.script import ScriptDirectory

log = logging.getLogger(__name__)

OLDEST_USABLE = "tenants"  # a migration that takes away what older gateways use must raise this
MIGRATION_LOCK = 0x51_01CE  # PostgreSQL's advisory locks have numbers for names
REVISION, REQUIRED = (
    sql.Table(name, sql.MetaData(), sql.Column("version_num", sql.String(32), primary_key=True))
    for name in ("sluice_revision", "sluice_schema")
)


def migrate(connection: sql.Connection) -> None:
    """Apply the migrations that the database lacks. One that is ahead is left as it is."""
    if connection.dialect.name == "postgresql":  # gateways start side by side
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
    config = alembic_config(connection)
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    required = _read(connection, REQUIRED)
    if required not in (None, *known):
        problem = f"It is of a later release, and needs one with the migration {required!r}."
        raise alembic.util.CommandError(problem)
    revision = _read(connection, REVISION) or required  # at first there was only that table
    if revision not in (None, *known):
        log.info("The database is of a later release, which this one can run beside.")
        return
    _write(connection, REVISION, revision)
    alembic.command.upgrade(config, "head")
    _write(connection, REQUIRED, OLDEST_USABLE)


def alembic_config(connection: sql.Connection | None) -> alembic.config.Config:
    config = alembic.config.Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config


def _read(connection: sql.Connection, table: sql.Table) -> str | None:
    table.create(connection, checkfirst=True)
    return connection.scalar(sql.select(table))


def _write(connection: sql.Connection, table: sql.Table, revision: str | None) -> None:
    if revision != _read(connection, table):
        connection.execute(sql.delete(table))
        connection.execute(sql.insert(table).values(version_num=revision))
