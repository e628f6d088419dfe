"""The sampler on bf16 logits over Qwen3's vocabulary, beside vLLM's if that can be imported.

    python benchmarks/sampler.py

Ours is replayed from a graph, and vLLM's is called eagerly, as each server does. vLLM has two: that
of its first model runner (`vllm`), and that of its second (`vllm_v2`), which serves dense models.
The `queued` times leave out what its launches take on the host. Ours also makes the token's
logprob. Flat logits, as of random weights, are the worst case for top-p.
"""

import json
import statistics
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
from timing import microseconds

from sluice.kernels.runtime.base import Runtime, Tensor
from sluice.kernels.runtime.select import select_runtime
from sluice.kernels.state.rows import Bounds, Drawn
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.shared.protocol.messages import Admit, ChoiceParams

VOCAB, TEMPERATURE, HISTORY, REPEATS = 151936, 0.8, 1024, 10
ROWS = [1, 32, 256]
SPREADS = {"peaked": 4.0, "flat": 1.0}  # the logits' standard deviation
FILTERS: dict[str, dict[str, Any]] = {
    "top-k and top-p": {"top_k": 50, "top_p": 0.9},
    "top-p": {"top_p": 0.9},
    "neither": {},
}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2}


def time_ours(runtime: Runtime, ops: TritonOps, logits: Tensor, fields: dict[str, Any]) -> float:
    """Each call draws the rows' next tokens, after a history that the penalties must count."""
    rows, rng = list(range(logits.shape[0])), np.random.default_rng(0)
    ops.rows.reset()
    for row in rows:
        tokens = rng.integers(VOCAB, size=HISTORY).tolist()
        params = ChoiceParams(3 * HISTORY // 2, TEMPERATURE, seed=row, **fields)
        blocks = [1] * ops.bounds.blocks_per_row
        ops.rows.admit(
            Admit(row, 0, tokens, HISTORY - 1, 2 * HISTORY, blocks, params, HISTORY // 2)
        )
    step = ops.rows.advance(rows, [1] * len(rows))
    ops.rows.write_mask_indices(step, [])
    ops.stage(step)

    def launch() -> None:
        for _ in range(REPEATS):
            ops.sample(logits, step.adjusted, step.filtered)

    elapsed = microseconds(runtime, launch) / REPEATS
    drawn = np.empty((len(rows), Drawn.WIDTH), np.int32)
    runtime.device.copy(drawn.ctypes.data, ops.tables["drawn"].pointer.address, drawn.nbytes)
    runtime.device.synchronize()
    assert (drawn[:, Drawn.TOKEN] >= 0).all(), "the timed calls drew nothing"
    return elapsed


def per_row(logits: Tensor, value: float | None, dtype: Any) -> Tensor:
    return None if value is None else logits.new_full((len(logits),), value, dtype=dtype)


def vllm_call(logits: Tensor, fields: dict[str, Any]) -> Callable[[], object]:
    import torch
    from vllm.v1.sample.logits_processor import LogitsProcessors
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.sampler import Sampler

    def column(value: float | None, dtype: Any = torch.float32) -> Tensor:
        return per_row(logits, value, dtype)

    metadata = SamplingMetadata(
        temperature=column(TEMPERATURE),
        all_greedy=False,
        all_random=True,
        top_p=column(fields.get("top_p")),
        top_k=column(fields.get("top_k"), torch.int32),
        generators={},
        max_num_logprobs=None,
        no_penalties=True,
        prompt_token_ids=None,
        frequency_penalties=column(0),
        presence_penalties=column(0),
        repetition_penalties=column(1),
        output_token_ids=[],
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(),
    )
    sampler = Sampler()
    return lambda: sampler(logits, metadata)  # it works on a copy in fp32


def vllm_v2_call(logits: Tensor, fields: dict[str, Any]) -> Callable[[], object]:
    """The kernels of its `Sampler.sample`, without the request state around them."""
    import torch
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
    from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

    seeds = torch.arange(len(logits), device=logits.device)
    rows, positions = seeds.int(), per_row(logits, HISTORY, torch.int64)
    temperature = per_row(logits, TEMPERATURE, torch.float32)
    top_k = per_row(logits, fields.get("top_k"), torch.int32)
    top_p = per_row(logits, fields.get("top_p"), torch.float32)

    def call() -> Tensor:
        copy = logits.clone()  # it works in place
        apply_temperature(copy, rows, temperature)
        kept = apply_top_k_top_p(copy, top_k, top_p)
        return gumbel_sample(kept, rows, temperature, seeds, positions, apply_temperature=False)

    return call


def time_eagerly(runtime: Runtime, call: Callable[[], object], queued: bool) -> float:
    import torch

    times, start, end = [], runtime.device.event(), runtime.device.event()
    for _ in range(4):  # the first compiles
        if queued:
            torch.cuda._sleep(20_000_000)  # cycles, in which the host launches everything
        start.record()
        for _ in range(REPEATS):
            call()
        end.record()
        end.wait()
        times.append(1e6 * end.seconds_since(start) / REPEATS)
    return statistics.median(times[1:])


def time_vllm(
    runtime: Runtime, logits: Tensor, fields: dict[str, Any]
) -> Iterator[tuple[str, float]]:
    for key, queued in ("us", False), ("queued_us", True):
        yield f"vllm_{key}", time_eagerly(runtime, vllm_call(logits, fields), queued)
    for key, queued in ("us", False), ("queued_us", True):
        with_copy = time_eagerly(runtime, vllm_v2_call(logits, fields), queued)
        yield f"vllm_v2_{key}", with_copy - time_eagerly(runtime, logits.clone, queued)


def make_ops(runtime: Runtime) -> TritonOps:
    bounds = Bounds(max(ROWS), 2 * HISTORY, block_size=16, tokens=max(ROWS))
    return TritonOps(runtime, bounds, [], VOCAB, "bfloat16")


def main() -> None:
    runtime = select_runtime()
    ops = make_ops(runtime)
    noise = np.random.default_rng(0).standard_normal((max(ROWS), VOCAB), np.float32)
    for (kind, spread), rows, (name, fields) in product(SPREADS.items(), ROWS, FILTERS.items()):
        logits = runtime.tensor(spread * noise[:rows], "bfloat16")
        report: dict[str, Any] = {"logits": kind, "rows": rows, "filter": name}
        try:
            report["us"] = round(time_ours(runtime, ops, logits, fields), 1)
            report["penalised_us"] = round(time_ours(runtime, ops, logits, fields | PENALTIES), 1)
            if find_spec("vllm"):
                for key, time in time_vllm(runtime, logits, fields):
                    report[key] = round(time, 1)
        except Exception as error:
            report["error"] = repr(error)
        print(json.dumps(report))


if __name__ == "__main__":
    main()
