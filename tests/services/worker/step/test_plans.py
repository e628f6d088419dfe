"""What a worker does with plans: at the bound, past it, out of order, and after a row has ended."""

import numpy as np
import pytest

from sluice.services.worker.step.runner import LaunchedStep
from sluice.shared.protocol.messages import Admit, ChoiceParams, Fault, Plan, Ready, Reset
from tests.services.worker.models.test_models import GOLDENS
from tests.tiny_models import PROMPTS

BOUND = 64
GOLDEN = [golden["output_ids"] for golden in GOLDENS["qwen3"]]


def admit(row, prompt, max_tokens=8, **params):
    """Row n has the eight blocks from 8n + 1 on."""
    blocks, params = list(range(8 * row + 1, 8 * row + 9)), ChoiceParams(max_tokens, **params)
    return Admit(row, row, prompt, 0, len(prompt) + max_tokens, blocks, params, len(prompt))


def plan(step, counts, *admits, incarnation="a"):
    return Plan(incarnation, step, admit=list(admits), rows=[*counts], counts=[*counts.values()])


def run(worker, *plans):
    """All are queued before any is read."""
    launches = [worker.handle(plan) for plan in plans]
    assert all(isinstance(launch, LaunchedStep) for launch in launches), launches
    return [worker.lifecycle.runner.collect(launch) for launch in launches]


def pool_of(worker):
    """[blocks, bytes], the null block first."""
    runner = worker.lifecycle.runner
    pool = runner.graphs.pool
    data = np.empty((pool.num_blocks + 1, pool.layout.block_bytes), np.uint8)
    runner.device.copy(data.ctypes.data, pool.memory.address, data.nbytes)
    runner.device.synchronize()
    return data


@pytest.fixture
def worker(each_worker):
    worker = each_worker()
    assert worker.lifecycle.runner.rows.bounds.tokens == BOUND
    assert isinstance(worker.handle(Reset("a")), Ready)
    return worker


@pytest.mark.parametrize("tokens", [BOUND, BOUND - 1, BOUND - 15])
def test_a_step_fills_the_per_token_buffers_to_their_bound_with_padding(worker, tokens):
    """Each of these pads to the bound, and the last token of the step is one that samples."""
    chunk, before = tokens - 5 - 16, pool_of(worker)
    first = plan(0, {2: chunk, 0: 5, 1: 16}, *(admit(n, PROMPTS[n]) for n in range(3)))
    results = run(worker, first, plan(1, {0: 1, 1: 1, 2: 83 - chunk}))
    assert results[0].tokens == [GOLDEN[0][0], GOLDEN[1][0]]
    assert results[1].tokens == [GOLDEN[0][1], GOLDEN[1][1], GOLDEN[2][0]]
    written = np.flatnonzero((pool_of(worker) != before).any(axis=1))
    assert set(written) <= {0, 1, 9, 10, *range(17, 23)}


def test_a_step_past_the_bound_is_refused_with_both_sizes_and_writes_nothing(worker):
    before = pool_of(worker)
    fault = worker.handle(plan(0, {0: 5, 2: 60}, admit(0, PROMPTS[0]), admit(2, PROMPTS[2])))
    assert fault == Fault("the worker refused step 0: a step of 65 tokens is over the bound of 64")
    np.testing.assert_array_equal(pool_of(worker), before)
    worker.handle(Reset("a"))
    assert run(worker, plan(0, {0: 16}, admit(0, PROMPTS[1])))[0].tokens == GOLDEN[1][:1]


def test_a_row_that_ends_with_steps_queued_emits_nothing_more_and_writes_no_block(worker):
    stops, goes_on = admit(0, PROMPTS[0], stop_ids=(GOLDEN[0][0],)), admit(1, PROMPTS[1])
    at_limit = admit(2, PROMPTS[0], max_tokens=1)
    [first] = run(worker, plan(0, {0: 5, 1: 16, 2: 5}, stops, goes_on, at_limit))
    assert first.finishes == ["stop", None, "length"]
    before = pool_of(worker)
    later = run(worker, *(plan(step, {0: 1, 1: 1, 2: 1}) for step in (1, 2, 3)))
    assert [(result.rows, result.tokens) for result in later] == [
        ([1], [n]) for n in GOLDEN[1][1:4]
    ]
    np.testing.assert_array_equal(pool_of(worker)[[1, 17]], before[[1, 17]])


def with_fields(admission, **fields):
    for name, value in fields.items():
        setattr(admission, name, value)
    return plan(1, {admission.row: 1}, admission)


BAD_PLANS = {
    "step 1 comes first": plan(2, {0: 1}),
    "refused step 0: step 1 comes first": plan(0, {0: 1}),
    "another incarnation": plan(1, {0: 1}, incarnation="b"),
    "row 8 is not among the 8 rows": plan(1, {8: 1}),
    "rows [3] run past their blocks": plan(1, {3: 1}),
    "row 0 is admitted while it is in use": plan(1, {0: 1}, admit(0, [5])),
    "blocks between 1 and 64": with_fields(admit(1, [5]), blocks=[65]),
    "in a context of 512": with_fields(admit(1, [5]), limit=513),
    "grammar 3 has not been compiled": with_fields(admit(1, [5]), grammar=3),
    "positions that are cached": with_fields(admit(1, [5, 6]), cached=1, score_from=0),
}


@pytest.mark.parametrize("cause", BAD_PLANS)
def test_a_bad_plan_gives_a_fault_and_nothing_runs_until_a_reset(fast_worker, cause):
    worker, first = fast_worker(), plan(0, {0: 5}, admit(0, PROMPTS[0]))
    worker.handle(Reset("a"))
    run(worker, first)
    assert cause in worker.handle(BAD_PLANS[cause]).message
    assert worker.handle(plan(1, {0: 1})) is None
    worker.handle(Reset("a"))
    assert [result.tokens[0] for result in run(worker, first, plan(1, {0: 1}))] == GOLDEN[0][:2]
