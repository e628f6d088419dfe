"""Replacing every service under load, by a release with a later protocol version and schema."""

import contextlib
import re
import shutil
from pathlib import Path

import psycopg
from alembic.script import ScriptDirectory

from sluice.services.gateway.db.migrate import alembic_config
from sluice.shared.protocol.version import PROTOCOL_VERSION
from tests.rig.client import Client
from tests.rig.load import PROMPTS, Load
from tests.rig.mesh import host_gib, variables
from tests.rig.reference import check, write_checkpoint
from tests.server import launched
from tests.support import wait_for

ROOT = Path(__file__).parents[2]
MIGRATION = """
import sqlalchemy as sql
from alembic import op

revision, down_revision = "later", {head!r}

def upgrade():
    op.create_table("later", sql.Column("id", sql.Integer, primary_key=True))
    for table in ("control", "operations", "usage", "batches"):
        op.add_column(table, sql.Column("later", sql.Integer, nullable=False, server_default="0"))
"""


def write_later_release(folder):
    """Copy the source, and change it so that the two cannot read each other's requests or tasks."""
    package = folder / "sluice"
    for name in ("kernels", "services", "shared"):
        shutil.copytree(ROOT / name, package / name)
    (package / "__init__.py").touch()
    for name, old, new in [
        ("version", r"PROTOCOL_VERSION = \d+", f"PROTOCOL_VERSION = {PROTOCOL_VERSION + 1}"),
        ("messages", r"(class (Submit|Plan)\(Struct, tag=)True", r'\1"Later\2"'),
        ("transfers", r"(class (Transfer|TransferStatus)\(Struct,)", r'\1 rename="camel",'),
        ("status", r"(class ReplicaLoad\(Struct)", r"\1, array_like=True"),
        ("control", r"\n    epoch: int", r"\n    later: int = 1\g<0>"),
    ]:
        path = package / "shared" / "protocol" / f"{name}.py"
        text, count = re.subn(old, new, path.read_text())
        assert count, old
        path.write_text(text)
    head = ScriptDirectory.from_config(alembic_config(None)).get_current_head()
    versions = package / "services" / "gateway" / "db" / "migrations" / "versions"
    (versions / "later.py").write_text(MIGRATION.format(head=head))
    return folder


class Release:
    """Starts the services of one release."""

    def __init__(self, stack, name, model, env):
        self._stack, self._model = stack, model
        self._env = env | {"SLUICE_REPLICA_ID": name, "SLUICE_DATA_DIR": model.parent / name}

    def start(self, service):
        return self._stack.enter_context(launched(service, self._model, env=self._env))

    def start_replica(self):
        return [self.start(service) for service in ("worker", "scheduler", "cache-transfer")]

    def start_gateway(self):
        (server := self.start("gateway")).wait_until_healthy()
        return server, Client(server.url)


def drain(*servers):
    for server in servers:
        server.process.terminate()
    assert [server.process.wait(60) for server in servers] == [0] * len(servers)


def test_every_service_is_replaced_under_load_and_no_request_fails(
    redis_url, postgres_url, tmp_path
):
    model, update = (write_checkpoint(tmp_path / f"model-{seed}", seed) for seed in (0, 1))
    env = variables(redis_url=redis_url, database_url=postgres_url, kv_store=tmp_path / "store")
    env["SLUICE_SWAP_SPACE"] = host_gib(80)
    later = {"PYTHONPATH": write_later_release(tmp_path / "later")}
    with contextlib.ExitStack() as stack:
        old, new = Release(stack, "old", model, env), Release(stack, "new", model, env | later)
        old_replica = old.start_replica()
        old_gateway, old_client = old.start_gateway()

        with Load(old_client).running() as load:
            new_replica = new.start_replica()
            new_gateway, new_client = new.start_gateway()
            load.clients.append(new_client)
            load.wait_for_round()
            for client, other in [(old_client, "new"), (new_client, "old")]:
                assert [r["id"] for r in client.status()["replicas"] if r["excluded"]] == [other]

            # An operation through either gateway holds at the other as soon as it returns.
            for number, (asked, other) in enumerate(
                [(old_client, new_client), (new_client, old_client)]
            ):
                asked.do("weights", model=[update, model][number], version=str(1 - number))
                assert other.generate(PROMPTS[0]).versions[0]["version"] == str(1 - number)
                other.generate(unshared := [number] * 100)
                asked.do("cache/clear")
                assert other.generate(unshared).cached == 0

            # An older gateway still starts, on the later schema.
            second_gateway, second_client = old.start_gateway()
            load.clients.append(second_client)
            for gateway, client in [(old_gateway, old_client), (second_gateway, second_client)]:
                load.wait_for_round()
                load.take_out(client)
                drain(gateway)
            drain(*old_replica[:2])
            old_replica[2].process.terminate()
            load.wait_for_round()

        wait_for(lambda: len(new_client.status()["replicas"]) == 1, "the old replica to be gone")
        new_client.wait_until_idle()
        for server in (*old_replica, *new_replica, old_gateway, second_gateway, new_gateway):
            assert not re.search("Traceback|cannot read|Lost Redis", server.log()), server.log()

    distinct = {repr((o.prompt, o.tokens, o.logprobs, o.versions)): o for o in load.outputs}
    for output in distinct.values():
        check(output, lambda version: int(version == "1"))
    with psycopg.connect(postgres_url) as database:
        query = "SELECT sum(requests), (SELECT count(*) FROM later) FROM usage"
        assert database.execute(query).fetchone()[0] >= len(load.outputs)
