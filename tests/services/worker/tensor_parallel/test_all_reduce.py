"""More than two ranks add their parts in one order, by either way. The ranks are threads."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import reduce
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest

from sluice.kernels.op_sets import find_op_set
from sluice.kernels.state.rows import Bounds
from sluice.services.worker.tensor_parallel import all_reduce

RANKS, WIDTH = 4, 24


@pytest.mark.parametrize(("tokens", "sends"), [(2, ["gather"]), (7, ["all to all", "gather"])])
def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(cpu_runtime, monkeypatch, tokens, sends):
    monkeypatch.setattr(all_reduce, "MOST_GATHERED", RANKS * 2 * WIDTH)
    parts = np.random.default_rng(0).standard_normal((RANKS, tokens, WIDTH), np.float32)
    barrier, sent = Barrier(RANKS, timeout=30), [None] * RANKS
    op_sets = [find_op_set("paddle")(cpu_runtime, Bounds(1, 16, 16, 16), [], 64) for _ in parts]

    def run(rank):
        own, used = copy(cpu_runtime), []

        def exchange(name, out, tensor):
            used.append(name)
            sent[rank] = own.download(tensor).ravel()
            barrier.wait()
            come = np.array(sent)
            own.upload(out, come if name == "gather" else come.reshape(RANKS, RANKS, -1)[:, rank])
            barrier.wait()

        own.all_gather = lambda *tensors: exchange("gather", *tensors)
        own.all_to_all = lambda *tensors: exchange("all to all", *tensors)
        own.has_all_to_all, op_sets[rank].prepare = True, lambda *_: None
        ops, x = (
            all_reduce.AllReduceOps(op_sets[rank], own, RANKS),
            own.tensor(parts[rank], "float32"),
        )
        ops.prepare(None, SimpleNamespace(num_blocks=1))
        ops.sum_ranks(x)
        return own.download(x), used

    with ThreadPoolExecutor(RANKS) as threads:
        for total, used in threads.map(run, range(RANKS)):
            np.testing.assert_array_equal(total, reduce(np.add, parts))
            assert used == sends
