"""Whose job a fair pool starts next."""

import threading
from functools import partial

import pytest

from sluice.shared.grammar.fair_pool import FairPool


@pytest.fixture
def stuck():
    """A job that runs until the test ends, or sets the event."""
    release = threading.Event()
    yield release
    release.set()


def test_a_tenant_cannot_fill_the_threads(stuck):
    pool = FairPool(3, "test")
    slow = [pool.submit(stuck.wait, "a", 1) for _ in range(8)]
    assert pool.submit(lambda: "done", "b", 1).result(30) == "done"
    assert [job.running() for job in slow] == [True] * 2 + [False] * 6


def test_large_jobs_leave_room_for_small_ones_of_any_tenant(stuck):
    pool = FairPool(3, "test")
    large = [pool.submit(stuck.wait, tenant, 100, large=True) for tenant in "aabbcc"]
    for tenant in "acd":
        assert pool.submit(lambda: "done", tenant, 1).result(30) == "done"
    assert [job.running() for job in large] == [True, False, True, False, False, False]


def test_tenants_take_turns_cheapest_first_and_a_cancelled_job_never_runs(stuck):
    pool, order, gate = FairPool(2, "test"), [], threading.Event()
    pool.submit(stuck.wait, "x", 1)
    pool.submit(gate.wait, "y", 1)
    names = ["a3", "a1", "a2", "a4", "b1", "b2"]
    jobs = [pool.submit(partial(order.append, name), name[0], int(name[1])) for name in names]
    assert jobs.pop(2).cancel()
    gate.set()
    for job in jobs:
        job.result(30)
    assert order == ["a1", "b1", "a3", "b2", "a4"]
