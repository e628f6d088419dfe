"""Migrations, which older gateways must outlive, on SQLite, PostgreSQL and PgBouncer."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import alembic.command
import pytest
import sqlalchemy as sql
from alembic.script import ScriptDirectory

from sluice.services.gateway.control.ledger import Ledger
from sluice.services.gateway.db.engine import TIMEOUT_SECONDS, open_database
from sluice.services.gateway.db.migrate import (
    OLDEST_USABLE,
    REQUIRED,
    REVISION,
    alembic_config,
)
from sluice.services.gateway.db.schema import METADATA
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.rig.managed import running_pgbouncer
from tests.services.gateway.db.support import differences


@pytest.fixture
def opener(request, tmp_path):
    """Opens a database of the kind that the test names."""
    with contextlib.ExitStack() as stack:
        url = None if request.param == "sqlite" else request.getfixturevalue("postgres_url")
        if request.param == "pgbouncer":
            url = stack.enter_context(running_pgbouncer(url))

        def open_one():
            engine = open_database(Settings(model="unused", data_dir=tmp_path, database_url=url))
            stack.callback(engine.dispose)
            return engine

        yield open_one


def on(*kinds):
    return pytest.mark.parametrize("opener", kinds, indirect=True)


@on("sqlite", "postgresql")
def test_the_migrations_make_the_tables_that_the_code_uses(opener):
    with opener().connect() as connection:
        assert differences(connection, METADATA) == []


def test_a_migration_only_adds_what_an_older_gateway_can_ignore():
    with sql.create_engine("sqlite://").begin() as connection:
        config = alembic_config(connection)
        alembic.command.upgrade(config, OLDEST_USABLE)
        scripts = list(ScriptDirectory.from_config(config).iterate_revisions("head", OLDEST_USABLE))
        assert scripts
        for script in reversed(scripts):
            (before := sql.MetaData()).reflect(
                connection, only=lambda name, _: name != REVISION.name
            )
            alembic.command.upgrade(config, script.revision)
            # These would undo the migration.
            for kind, *_, part in differences(connection, before):
                if kind == "remove_column":
                    assert part.nullable or part.server_default, f"{part} needs a default"
                elif kind in ("remove_index", "remove_constraint"):
                    is_plain = kind == "remove_index" and not part.unique
                    assert is_plain or part.table.name not in before.tables, part
                else:
                    assert kind == "remove_table", f"{script.revision} changes {part}"


@on("sqlite", "postgresql")
def test_a_later_schema_opens_as_it_is_unless_it_says_that_it_needs_a_later_release(opener):
    with (engine := opener()).begin() as connection:
        # All that a gateway of the first release reads, and it must know the revision.
        assert connection.scalar(sql.select(REQUIRED)) == "tenants"
        connection.execute(sql.update(REVISION).values(version_num="later"))
        connection.exec_driver_sql("ALTER TABLE control ADD COLUMN later INTEGER")
    assert Ledger(opener(), None).read()[0].revision == 1
    with engine.begin() as connection:
        assert connection.scalar(sql.select(REVISION)) == "later"
        connection.execute(sql.update(REQUIRED).values(version_num="later"))
    with pytest.raises(SluiceError, match="needs one with the migration 'later'"):
        opener()


@on("pgbouncer")
def test_gateways_share_pgbouncers_sessions_and_leave_nothing_in_them(opener):
    def read_often(book):
        return {book.read()[0].database for _ in range(20)}  # psycopg would prepare the sixth

    books = [Ledger(opener(), None) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert len(set().union(*threads.map(read_often, books))) == 1
    limit = "SHOW idle_in_transaction_session_timeout"
    with (engine := opener()).begin() as connection:
        assert connection.exec_driver_sql(limit).scalar() == f"{TIMEOUT_SECONDS}s"
    with contextlib.closing(engine.raw_connection()) as other_program:
        assert other_program.cursor().execute(limit).fetchone() == ("0",)
