"""What the record costs a gateway, and whether it stays bounded, against a stand-in scheduler.

    python -m benchmarks.record cpu|noise|bytecodes|growth [REQUESTS]

`cpu` and `bytecodes` send the cheapest request that there is, in turn to a gateway and to one whose
record is cut out. They compare the microseconds of CPU, or the bytecodes, of all their threads.
`noise` is `cpu` with the record cut out of both. `growth` sends requests of several endings, and
then times some searches.
"""

import contextlib
import json
import socket
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import msgspec
import psutil

from benchmarks.gateway import cpu_seconds
from sluice.services.gateway.record.history import POINT_SECONDS
from sluice.shared.bus import redis_keys
from sluice.shared.model.folder import find_folder
from sluice.shared.protocol.messages import Delta, Output, Submit, ToScheduler
from tests.services.gateway import stand_in
from tests.support import SMOLLM2, running_redis

CLIENTS, ROUNDS = 16, 8
SIDES = ("with", "without")
CHEAPEST = {"prompt": [5, 6], "max_tokens": 1}
MIXED = [CHEAPEST, CHEAPEST, CHEAPEST | {"top_p": 7}, CHEAPEST | {"seed": 500}]  # 500: it fails
CUT_OUT = r"""
import inspect, re
from sluice.services.gateway.telemetry import choice_observer
source, marks = re.subn(r"self\.marks\.append\(.*", "pass", inspect.getsource(choice_observer))
assert marks
exec(source.replace("self.marks[0][0]", "self._trace.arrived"), vars(choice_observer))
from sluice.services.gateway.telemetry.middleware import RequestRecorder
RequestRecorder.follow = choice_observer.ChoiceObserver.enter = slice  # a cheap call
"""
NO_LOOPS = """
import contextlib
from sluice.services.gateway.record.record import Record
Record.running = lambda *_: contextlib.nullcontext()
"""
# The first write fills the shelves, so that each later entry costs the deletion of another.
FULL_SHELVES = """
from sluice.services.gateway.record import pages, record
def fill(connection, shelves):
    record.write_pages, copies = pages.write_pages, [*shelves.values()][0][:1] * pages.KEPT
    pages.write_pages(connection, dict.fromkeys(pages.BY_SECONDS[:2], copies))
record.write_pages = fill
"""
ONE_CORE = """
import os
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
"""
COUNT_BYTECODES = """
import sys, threading
from starlette.responses import JSONResponse
from sluice.services.gateway import service
count, create_app = 0, service.create_app
def trace(frame, event, _):
    global count
    frame.f_trace_opcodes, frame.f_trace_lines = True, False
    count += event == "opcode"
    return trace
async def report(request):
    sys.settrace(trace)
    return JSONResponse(count)
def app_with_report(*parts):
    threading.settrace(trace)
    (app := create_app(*parts)).add_route("/bytecodes", report)
    return app
service.create_app = app_with_report
"""


class QuickScheduler(stand_in.Scheduler):
    """Answers all the Submits that wait in one message, as a real scheduler's turn does."""

    def _step(self) -> None:
        inbox, pipeline = redis_keys.scheduler_inbox("0"), self.redis.pipeline(transaction=False)
        pipeline.sadd(redis_keys.REPLICAS, "0")
        pipeline.set(redis_keys.replica_status("0"), msgspec.msgpack.encode(self.status))
        *_, first, rest = pipeline.blpop([inbox], 0.2).lpop(inbox, 100).execute()
        items = [*(first or [])[1:], *(rest or [])]
        messages = [msgspec.msgpack.decode(item, type=ToScheduler) for item in items]
        if submits := [message for message in messages if isinstance(message, Submit)]:
            ids = [submit.request for submit in submits]
            self.send(submits[0], Output(ids, states=[(id, "prefill") for id in ids]))
            self.send(submits[0], Output(deltas=[_last_delta(submit) for submit in submits]))


def _last_delta(submit: Submit) -> Delta:
    if submit.params.seed == 500:
        return Delta(submit.request, 0, [], [], None, 0, "error", code="invalid_grammar")
    return Delta(submit.request, 0, [1000], [-0.5], None, 0, "length")


@contextlib.contextmanager
def gateway_with(prelude: str) -> Iterator[tuple[stand_in.Gateway, Path]]:
    """Yield a gateway that has first run `prelude`, and its database."""
    with contextlib.ExitStack() as stack:
        database = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sluice.db")
        stack.enter_context(QuickScheduler(url := stack.enter_context(running_redis())))
        with patch.object(stand_in, "GATEWAY_MAIN", prelude + stand_in.GATEWAY_MAIN):
            folder, database_url = find_folder(SMOLLM2), f"sqlite:///{database}"
            running = stand_in.running_gateway(folder, url, database_url=database_url)
            gateway = stack.enter_context(running)
        gateway.wait_until("/ready", 200)
        yield gateway, database


def send(gateways: list[stand_in.Gateway], bodies: list[dict[str, object]], count: int) -> None:
    """Post `count` bodies to each gateway, CLIENTS at once, to one gateway after the other."""
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{}"
    posts = [head.format(len(body), body).encode() for body in map(json.dumps, bodies)]
    with contextlib.ExitStack() as stack:
        groups = [
            [
                stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
                for _ in range(CLIENTS)
            ]
            for gateway in gateways
        ]
        for clients in groups * (count // CLIENTS):
            for client, post in zip(clients, cycle(posts)):
                client.sendall(post)
            for client, body in zip(clients, cycle(bodies)):
                reply = b""
                while not reply.endswith(b"}"):
                    reply += client.recv(65536) or sys.exit("The gateway hung up.")
                assert reply.startswith(b"HTTP/1.1 200") == (body is CHEAPEST), reply


def cpu(requests: int = 4000, preludes: tuple[str, str] = (FULL_SHELVES, CUT_OUT)) -> None:
    """Print each gateway's microseconds in a second at rest, and beyond those for a request.

    In the rounds both make the plots and watch for events, which cost by the second: an error in
    that rate would otherwise pass for a cost of the requests. Each round has new processes, and
    each side starts first as often: with the same code, the first has taken 1 to 2% more.
    """
    with _warm_pair(("", NO_LOOPS)) as pair:
        seconds, amounts = _spent(pair, 10 * POINT_SECONDS, 0)
    print(json.dumps({"a second at rest": _by_side([amount / seconds for amount in amounts])}))
    rate, percents = amounts[0] / seconds, []
    for number in range(ROUNDS):
        order = slice(None, None, -1 if number % 2 else 1)
        with _warm_pair(preludes[order]) as pair:
            seconds, amounts = _spent(pair, POINT_SECONDS + 0.2, requests)  # until all is written
        each = [(amount - rate * seconds) / requests for amount in amounts[order]]
        percents.append(round(100 * (each[0] / each[1] - 1), 2))
        print(json.dumps(_by_side(each) | {"percent": percents[-1]}), flush=True)
    print(json.dumps({"median percent": round(statistics.median(percents), 2)}))


def noise(requests: int = 4000) -> None:
    cpu(requests, (CUT_OUT, CUT_OUT))


@contextlib.contextmanager
def _warm_pair(preludes: tuple[str, ...]) -> Iterator[list[stand_in.Gateway]]:
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(gateway_with(ONE_CORE + one))[0] for one in preludes]
        _spent(pair, POINT_SECONDS + 1, 10 * CLIENTS)
        yield pair


def _spent(pair: list[stand_in.Gateway], rest: float, count: int) -> tuple[float, list[float]]:
    """Send requests, and rest. Return the seconds that took, and each gateway's microseconds."""
    start, before = time.monotonic(), [cpu_seconds(gateway) for gateway in pair]
    send(pair, [CHEAPEST], count)
    time.sleep(rest)
    amounts = [1e6 * (cpu_seconds(one) - then) for one, then in zip(pair, before, strict=True)]
    return time.monotonic() - start, amounts


def _by_side(figures: list[float]) -> dict[str, float]:
    return dict(zip(SIDES, map(round, figures), strict=True))


def bytecodes(requests: int = 40) -> None:
    """Print the fewest that a request takes, when no background loop runs beside it."""

    def between_readings(gateway: stand_in.Gateway, post: bool) -> int:
        before = gateway.http.get("/bytecodes").json()
        if post:
            gateway.complete(**CHEAPEST).raise_for_status()
        return gateway.http.get("/bytecodes").json() - before

    for side, prelude in zip(SIDES, ("", CUT_OUT + NO_LOOPS), strict=True):
        with gateway_with(prelude + COUNT_BYTECODES) as (gateway, _):
            between_readings(gateway, post=False)  # which starts the count
            idle, busy = (
                min(between_readings(gateway, post) for _ in range(requests))
                for post in (False, True)
            )
            print(json.dumps({side: busy - idle}))


def growth(requests: int = 100_000) -> None:
    with gateway_with("") as (gateway, database):
        for tenth in range(1, 11):
            send([gateway], MIXED, requests // 10)
            time.sleep(POINT_SECONDS + 0.2)
            with contextlib.closing(sqlite3.connect(database)) as connection:
                query = "SELECT sum(json_array_length(entries)) FROM request_pages"
                (entries,) = connection.execute(query).fetchone()
                (pages,) = connection.execute("PRAGMA page_count").fetchone()
                (size,) = connection.execute("PRAGMA page_size").fetchone()
            memory = psutil.Process(gateway.process.pid).memory_info().rss
            figures = {"requests": tenth * requests // 10, "entries": entries}
            figures |= {"database_mib": round(pages * size / 2**20, 1)}
            print(json.dumps(figures | {"gateway_mib": round(memory / 2**20, 1)}), flush=True)
        for query in ("limit=100", "limit=1000", "id=missing", "failed=true&key=no-key"):
            start = cpu_seconds(gateway)
            gateway.http.get(f"/admin/requests?{query}").raise_for_status()
            print(
                json.dumps({"search": query, "cpu_ms": round(1e3 * (cpu_seconds(gateway) - start))})
            )


if __name__ == "__main__":
    modes = {"cpu": cpu, "noise": noise, "bytecodes": bytecodes, "growth": growth}
    modes[sys.argv[1]](*map(int, sys.argv[2:]))
