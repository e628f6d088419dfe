"""Where the supervisor puts several replicas, and what it does with one that fails or is silent."""

from functools import partial

import pytest

from sluice.services.cli.serve import supervised, topology
from sluice.services.cli.serve.children import Children
from sluice.services.cli.serve.event_writer import EventWriter
from sluice.services.cli.serve.supervised import SupervisedProcess, SupervisedProcesses
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.record.events import read_events
from sluice.shared.bus.connection import connect
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.support import wait_for


@pytest.fixture
def children():
    with Children() as children:
        yield children


def sleeper(children, name, replica, **fields):
    launch = partial(children.start, name, ["sleep", "600"], {}, str)
    return SupervisedProcess(name, launch, replica, needs_redis=False, steady_seconds=600, **fields)


def tend_until(tended, condition, what):
    def step():
        tended.poll(lambda: True)
        return condition()

    wait_for(step, what)


def crash_until_given_up(tended, part):
    def is_given_up():
        if part.child:
            part.child.process.kill()
        return part not in tended.processes

    tend_until(tended, is_given_up, "the supervisor to give up")


def test_a_crash_loop_ends_its_own_replica_and_the_server_only_with_the_last(
    children, monkeypatch, caplog
):
    monkeypatch.setattr(supervised, "BACKOFF_SECONDS", (0, 0))
    workers, schedulers = ([sleeper(children, n, id) for id in "01"] for n in ("worker", "sched"))
    tended = SupervisedProcesses(workers + schedulers, "", 60, {"0", "1"})
    tended.start()
    crash_until_given_up(tended, workers[1])
    assert "worker of replica 1 is in a crash loop" in caplog.text
    assert tended.processes == [workers[0], schedulers[0]]
    assert [part.child.running for part in schedulers] == [True, False]
    with pytest.raises(SluiceError, match="worker of replica 0 is in a crash loop"):
        crash_until_given_up(tended, workers[0])


def test_only_a_part_that_was_up_and_fell_silent_is_killed(children, redis_url, caplog):
    beating = {"well", "hung"}
    well, hung, loading = group = [
        sleeper(children, name, "0", heartbeat=lambda _, name=name: name in beating)
        for name in ("well", "hung", "loading")
    ]
    tended = SupervisedProcesses(group, redis_url, supervised.TICK_SECONDS, {"0"})
    tended.start()
    tended.poll(lambda: True)
    first = {part: part.child for part in group}
    beating.remove("hung")
    tend_until(tended, lambda: hung.child not in (None, first[hung]), "its successor")
    assert "had no heartbeat" in caplog.text and not first[hung].running
    assert first[well].running and first[loading].running


def test_no_part_is_killed_for_the_silence_of_a_full_redis(children, redis_url, monkeypatch):
    monkeypatch.setattr(supervised, "TICK_SECONDS", 1e-9)
    client = connect(redis_url)
    part = sleeper(children, "worker", "0", heartbeat=lambda client: client.exists("beat"))
    tended = SupervisedProcesses([part], redis_url, 0, {"0"})
    client.set("beat", 1)
    tended.start()
    tended.poll(lambda: True)
    first = part.child
    client.config_set("maxmemory", 1)
    client.delete("beat")
    for _ in range(3):
        tended.poll(lambda: True)
    assert part.child is first and part.silent_ticks == 0
    client.config_set("maxmemory", 0)
    tend_until(tended, lambda: not first.running, "its end")


def test_ends_and_restarts_reach_the_database_with_no_redis_or_gateway(
    children, monkeypatch, tmp_path
):
    monkeypatch.setattr(supervised, "BACKOFF_SECONDS", (0,))
    settings, scripts = Settings(model="unused", data_dir=tmp_path), ["kill -TERM $$", "exit 3"]
    part = sleeper(children, "Redis server", None)
    part.launch = lambda: children.start(part.name, ["sh", "-c", scripts.pop()], {}, str)
    with pytest.raises(SluiceError, match="crash loop"), EventWriter(settings) as writer:
        tended = SupervisedProcesses([part], "", 60, set(), writer.tell)
        tended.start()
        tend_until(tended, lambda: False, "the supervisor to give up")
    engine = open_database(settings)
    wait_for(lambda: len(read_events(engine, (), None, 9)) == 4, "the events")
    assert [(e.service, e.kind, e.details) for e in read_events(engine, (), None, 9)[::-1]] == [
        ("redis", "death", {"exit_status": 3}),
        ("redis", "restart", {}),
        ("redis", "death", {"signal": "SIGTERM"}),
        ("redis", "crash_loop", {}),
    ]
    engine.dispose()


class Recorder:
    def start(self, name, command, variables, *_, **__):
        return variables


def test_replicas_of_several_ranks_take_sets_of_cards(monkeypatch):
    monkeypatch.setattr(topology, "visible_cards", lambda: list("01234"))
    parts = topology.service_processes(
        Recorder(), Settings(model="m", replicas=3, tensor_parallel_size=2)
    )
    for name, seen in [
        ("worker", ["0,1", "2,3", "0,1"]),
        ("cache-transfer", ["0,1,2,3", "2,3,0,1", "0,1,2,3"]),
    ]:
        assert [p.launch()["CUDA_VISIBLE_DEVICES"] for p in parts if p.name == name] == seen
    with pytest.raises(SluiceError, match="size 8 needs a card for each rank, and sees 5"):
        topology.service_processes(Recorder(), Settings(model="m", tensor_parallel_size=8))


def test_replicas_take_the_cards_in_turn_and_those_that_share_one_split_it(monkeypatch):
    monkeypatch.setattr(topology, "visible_cards", lambda: ["4", "6"])
    settings = Settings(model="m", replicas=2, prefill_replicas=1, gpu_memory_utilization=0.8)
    workers = [p for p in topology.service_processes(Recorder(), settings) if p.name == "worker"]
    names = ("SLUICE_REPLICA_ID", "CUDA_VISIBLE_DEVICES", "SLUICE_GPU_MEMORY_UTILIZATION")
    assert [[worker.launch()[name] for name in names] for worker in workers] == [
        ["0", "4", "0.4"],
        ["1", "6", "0.8"],
        ["prefill-0", "4", "0.4"],
    ]
    assert [worker.after for worker in workers] == [None, None, workers[0]]
