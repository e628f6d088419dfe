"""The record's tables, in SQLite and in PostgreSQL behind PgBouncer."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

from sluice.services.gateway.db.schema import EVENTS, HISTORY, REQUEST_PAGES
from sluice.services.gateway.record import events, history, pages
from sluice.services.gateway.record.entries import RequestEntry, RequestFilter
from sluice.services.gateway.record.events import read_events, record_transaction, write_events
from sluice.services.gateway.record.history import Point, read_points, write_points
from sluice.services.gateway.record.pages import UnwrittenEntries, search_pages, write_pages
from sluice.shared.telemetry.events import ServerEvent


def entry(at, seconds=0.01, ending="stop", status=200, key="k", name="name"):
    fields = "/v1/completions", False, key, f"id-{at}", [name], "", status, ending
    return RequestEntry(at, at, seconds, *fields, failovers=[], marks=[], adapters=[])


def write(engine, entries):
    unwritten = UnwrittenEntries()
    for one in entries:
        unwritten.add(one)
    with record_transaction(engine) as connection:
        write_pages(connection, unwritten.copy())


def rows(engine, table):
    with engine.connect() as connection:
        return connection.scalar(sql.select(sql.func.count()).select_from(table))


def test_a_flood_pushes_out_only_its_own_kind(engine, monkeypatch):
    monkeypatch.setattr(pages, "KEPT", 1000)
    rare = [entry(4.0, 0.5), entry(3.0, 30), entry(2.0, ending="error")]
    rare.append(entry(1.0, ending="refused", status=503))
    write(engine, rare)
    for start in range(10, 10_010, 1000):
        times = [float(at) for at in range(start, start + 1000)]
        write(engine, map(entry, times))
        write(engine, [entry(at + 0.5, ending="refused", status=429) for at in times])
    assert search_pages(engine, RequestFilter(before=5.0)) == rare
    assert search_pages(engine, RequestFilter(seconds=0.4)) == rare[:2]
    assert rows(engine, REQUEST_PAGES) == len(rare) + 2 * 1000 // pages.PAGE_ENTRIES


def test_memory_keeps_the_newest_and_forgets_only_what_was_written(monkeypatch):
    monkeypatch.setattr(pages, "MAX_UNWRITTEN", 3)
    unwritten = UnwrittenEntries()
    for at in range(5):
        unwritten.add(entry(at))
    writing = unwritten.copy()
    unwritten.add(entry(5))
    assert [one.started_at for one in unwritten] == [3, 4, 5]
    unwritten.forget(writing)
    assert [one.started_at for one in unwritten] == [5]


def test_a_search_finds_what_reading_everything_would(engine, monkeypatch):
    monkeypatch.setattr(pages, "PAGES_A_READ", 4)
    rng, names = random.Random(0), ["a", "A", "%", "_", '"\\', "\0", "é", "x" * 128]
    everything = [
        entry(
            rng.random() * 100,
            rng.choice([0.01, 0.5, 20]),
            rng.choice(["stop", "error", "refused"]),
            key=rng.choice("kl"),
            name=rng.choice(names),
        )
        for _ in range(200)
    ]
    with ThreadPoolExecutor(4) as gateways:
        list(gateways.map(lambda at: write(engine, everything[at::20]), range(20)))
    for _ in range(60):
        name, key = rng.choice([None, *names]), rng.choice([None, "k"])
        failed, limit = rng.choice([None, True, False]), rng.choice([1, 5, 1000])
        seconds, before = rng.choice([0, 0.5]), rng.choice([50.0, 101.0])
        expected = [
            one
            for one in sorted(everything, key=lambda one: -one.started_at)
            if name in (None, *one.names) and key in (None, one.key_id)
            if failed in (None, one.ending != "stop")
            if one.seconds >= seconds and one.started_at < before
        ]
        wanted = RequestFilter(
            name=name, key_id=key, failed=failed, seconds=seconds, before=before, limit=limit
        )
        assert search_pages(engine, wanted) == expected[:limit]


def test_outages_that_all_gateways_see_are_each_stored_once(engine):
    def see(gateway):
        outages = [
            ServerEvent(at=at + gateway / 3, kind="redis_down", message="") for at in (0, 1, 99)
        ]
        for _ in range(2):  # as after a lost answer
            write_events(
                engine, str(gateway), [*outages, ServerEvent(id="one", kind="death", message="")]
            )

    with ThreadPoolExecutor(4) as gateways:
        list(gateways.map(see, range(4)))
    assert [event.kind for event in read_events(engine, (), None, 100)] == [
        "death",
        *["redis_down"] * 3,
    ]
    assert len(read_events(engine, ["redis_down", "stop"], 50, 100)) == 2


def test_only_the_newest_events_and_the_last_hour_are_kept(engine, monkeypatch):
    monkeypatch.setattr(events, "KEPT", 5)
    deaths = [ServerEvent(id=str(n), at=n, kind="death", message="\0") for n in range(20)]
    write_events(engine, "supervisor", deaths)
    assert [event.at for event in read_events(engine, (), None, 100)] == [19, 18, 17, 16, 15]
    assert rows(engine, EVENTS) == 5

    now = int(time.time())
    for state in ("first", "second"):
        with record_transaction(engine) as connection:
            write_points(connection, [Point(at, state) for at in range(now - 7200, now + 1, 2)])
    assert rows(engine, HISTORY) == history.KEPT_POINTS
    assert read_points(engine, now - 4) == [Point(now, "first"), Point(now - 2, "first")]


def test_a_point_has_rates_and_quantiles_and_none_across_a_restart_of_redis():
    first, tokens = "vllm:time_to_first_token_seconds", "vllm:generation_tokens_total"
    then = {(tokens,): 100, (first, "0.1"): 7}
    now = {(tokens,): 300, (first, "0.1"): 57, (first, "0.15"): 0, (first, "2.5"): 50}
    history._add_growth(point := Point(0, ""), now, then, seconds=2)
    assert (point.output_tokens_per_second, point.between_tokens_p50) == (100, None)
    assert (point.first_token_p50, point.first_token_p99) == pytest.approx((0.1, 2.48))
    history._add_growth(point := Point(0, ""), {}, now, seconds=2)
    assert point == Point(0, "")
