"""Single services on separate networks, joined by a Redis with a password and by PostgreSQL."""

import contextlib

import psycopg
import pytest
import redis

from tests.rig.cluster import Replicas, serve_goldens, stopped
from tests.rig.mesh import P, variables
from tests.rig.network import Network
from tests.server import launched
from tests.support import running_postgres, running_redis, wait_for

GATEWAYS, REPLICAS, KEY, TOKENS = ("front1", "front2"), ("one", "two"), "admin", 60


@pytest.fixture(scope="module")
def site(smollm2_folder, tmp_path_factory):
    """The test's client, Redis and PostgreSQL are on the hub."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(*GATEWAYS, *REPLICAS))
        stack.enter_context(network.on("hub"))
        hub = network.addresses["hub"]
        with redis.Redis.from_url(stack.enter_context(running_redis())) as client:
            client.config_set("bind", hub)
            client.config_set("port", 6379)
            client.config_set("requirepass", "hunter2")
        settings = {"redis_url": f"redis://:hunter2@{hub}:6379/0", "swap_space": 0.05}
        with psycopg.connect(stack.enter_context(running_postgres(5432, hub))) as connection:
            connection.execute("ALTER USER sluice PASSWORD 'hunter3'")
        settings |= {
            "database_url": f"postgresql://sluice:hunter3@{hub}/postgres",
            "admin_key": KEY,
        }
        for machine in (*REPLICAS, *GATEWAYS):
            own = {"replica_id": machine, "host": network.addresses[machine]}
            env = variables(data_dir=tmp_path_factory.mktemp(machine), **settings, **own)
            services = (
                ["gateway"] if machine in GATEWAYS else ["worker", "scheduler", "cache-transfer"]
            )
            with network.on(machine):
                for service in services:
                    stack.enter_context(launched(service, smollm2_folder, env=env, port=8000))
        clients = [Replicas(f"http://{network.addresses[name]}:8000", 2, KEY) for name in GATEWAYS]
        for client in clients:
            client.wait_until_whole()
        yield network, clients, clients[0].generate(P[:20], TOKENS).tokens


def paused_in_mid_stream(client):
    """Return a stream that cannot end before the cut, and the id of its replica."""
    client.do("pause")
    with client.in_mid_stream(stream := client.start(P[:20], TOKENS)) as replica:
        assert client.post("pause", timeout=0.01).is_success  # it holds once the worker goes on
    wait_for(lambda: not client.status()["operation"], "the pause")
    assert not stream.ended.done()
    return stream, replica


def test_either_gateway_serves_the_goldens_and_sees_the_others_operations(site):
    _, (first, second), _ = site
    serve_goldens(first)
    epoch = second.do("cache/clear")["epoch"]
    assert first.status()["epoch"] == epoch
    serve_goldens(second)


def test_a_stream_leaves_a_replica_that_is_cut_off_which_then_rejoins(site):
    network, (client, _), undisturbed = site
    client.wait_until_idle()
    stream, lost = paused_in_mid_stream(client)
    with network.cut_off(lost):
        client.do("resume")
        assert stream.result().tokens == undisturbed
        assert lost not in client.replicas()
        client.do("cache/clear")
    client.wait_until_whole()
    client.wait_until_idle()
    assert client.replicas()[lost]["blocks"]["device"]["cached"] == 0  # it has caught up
    (other,) = set(REPLICAS) - {lost}
    with stopped(client.part(other, "worker")):
        serve_goldens(client)


def test_a_gateway_that_is_cut_off_resumes_its_streams(site):
    network, (first, second), undisturbed = site
    first.wait_until_whole()
    stream, _ = paused_in_mid_stream(first)
    with network.cut_off(GATEWAYS[0]):
        # Without its subscription it is not taken for stalled, which spares a wait.
        with redis.Redis(network.addresses["hub"], password="hunter2") as hub:
            for one in hub.client_list("pubsub"):
                if one["addr"].startswith(f"{network.addresses[GATEWAYS[0]]}:"):
                    hub.client_kill(one["addr"])
        second.wait_until_idle()  # the schedulers have taken it for dead
        second.do("resume")
    assert stream.result().tokens == undisturbed
    wait_for(lambda: not first.status()["paused"], "the gateway to reach PostgreSQL again")
