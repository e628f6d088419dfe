import contextlib

import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.shared.settings import Settings
from tests.rig.managed import running_pgbouncer


@pytest.fixture(params=["sqlite", "pgbouncer"])
def engine(request, tmp_path):
    with contextlib.ExitStack() as stack:
        url = None
        if request.param == "pgbouncer":
            url = stack.enter_context(running_pgbouncer(request.getfixturevalue("postgres_url")))
        engine = open_database(Settings(model="unused", data_dir=tmp_path, database_url=url))
        yield engine
        engine.dispose()
