"""Two gateways that share only PostgreSQL and Redis, as on two machines, and one real replica."""

import contextlib
import itertools
import sys
from pathlib import Path

import psycopg
import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.usage import report
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import Tenant, total_of
from tests.rig.client import Client
from tests.rig.mesh import variables
from tests.rig.reference import write_checkpoint
from tests.server import launched
from tests.support import running_redis, wait_for

LISTING_GATEWAY = (sys.executable, "-P", Path(__file__).with_name("listing_gateway.py"))
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


class Fleet:
    def __init__(self, folder, database_url):
        self.folder = folder
        self.model = write_checkpoint(folder / "model", 0)
        self.env = variables(
            redis_url=f"unix://{folder}/redis.sock",
            database_url=database_url,
            served_model_name="tiny",
            chat_template=TEMPLATE,
            api_key="flag",
            admin_key="root",
            max_num_seqs=8,
            max_waiting=0,
            num_device_blocks=512,
            swap_space=0,
            drain_timeout=1,
        ) | {"ROUTES_FILE": folder / "routes.json"}
        self.engine = open_database(Settings(model="unused", database_url=database_url))
        self.keys = KeyStore(self.engine)
        self.servers, self._stacks, self._names = {}, {}, itertools.count()

    def launch(self, *names):
        for name in names:
            stack = self._stacks[name] = contextlib.ExitStack()
            if name == "redis":
                stack.enter_context(running_redis(self.folder / "redis.sock"))
                continue
            service, command = name.split()[0], LISTING_GATEWAY if name == "gateway 0" else None
            port = self.servers[name].port if name in self.servers else None
            server = launched(service, self.model, env=self.env, command=command, port=port)
            self.servers[name] = stack.enter_context(server)

    def kill(self, *names):
        for name in names or reversed(list(self._stacks)):
            if name in self.servers:
                self.servers[name].process.kill()
            self._stacks.pop(name).close()

    def restart_redis(self):
        self.kill("redis")
        self.launch("redis")
        self.wait_until_up()

    @contextlib.contextmanager
    def database_down(self):
        name = self.folder.name
        url = self.env["SLUICE_DATABASE_URL"].replace(f"/{name}?", "/postgres?")
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
            connection.execute(sessions, [name])
            try:
                yield
            finally:
                connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")

    def wait_until_up(self):
        for number in (0, 1):
            self.servers[f"gateway {number}"].wait_until_healthy()
            wait_for(lambda n=number: self.using("root", n).complete().is_success, "a reply", 120)

    @property
    def admin(self):
        return Client(self.servers["gateway 0"].url, "root")

    def using(self, secret, gateway=0):
        return Tenant(self.servers[f"gateway {gateway}"].url, secret)

    def new_key(self, **limits):
        """Create a key, and return a client that holds it for each gateway."""
        key, secret = self.keys.create(f"tenant {next(self._names)}", **limits)
        holders = [self.using(secret, gateway) for gateway in (0, 1)]
        for holder in holders:
            holder.id = key.id
        return holders

    def usage(self, holder):
        return total_of(report(self.engine, holder.id))

    def wait_for_usage(self, holder, expected):
        wait_for(lambda: self.usage(holder)["requests"] >= expected["requests"], "the usage")
        assert self.usage(holder) == expected


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("fleet")
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {folder.name}")
    fleet = Fleet(folder, postgres.replace("/postgres?", f"/{folder.name}?"))
    try:
        fleet.launch("redis", "worker", "scheduler", "gateway 0", "gateway 1")
        fleet.wait_until_up()
        yield fleet
    finally:
        fleet.kill()
        fleet.engine.dispose()
