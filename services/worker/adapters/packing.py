"""Packs one rank's share of an adapter as a slot holds it; see kernels/state/adapters.py."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sluice.kernels.state.adapters import UNIT, PartEntry
from sluice.services.worker.adapters.peft import Factors
from sluice.services.worker.weights.lora_parts import LoraParts, split_expert

THREADS = 4


def pack_adapter(
    modules: dict[str, Factors],
    own: LoraParts,
    span: Callable[[str, int, int], slice],
    allocate: Callable[[int], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of the parts, and their values in an array from `allocate`.

    `span` is the `Shard`'s.
    """
    by_part: defaultdict[str, dict[int, Factors]] = defaultdict(dict)
    for module, factors in modules.items():
        name, expert = split_expert(module)
        by_part[name][expert] = factors
    entries, end = np.zeros((len(own.named), PartEntry.WIDTH), np.int64), 0
    for name, experts in by_part.items():
        part, rank = own.named[name], max(len(factors.a) for factors in experts.values())
        a_size, b_size = part.sizes(rank)
        entries[part.number] = end // UNIT, (end + a_size) // UNIT, rank
        end += a_size + b_size
    values = allocate(end)

    def pack(name: str) -> None:
        part, experts = own.named[name], by_part[name]
        *starts, rank = entries[part.number].tolist()
        all_a, all_b = (
            values[start * UNIT :][: part.experts * rank * size].reshape(-1, rank, size)
            for start, size in zip(starts, (part.inputs, part.outputs), strict=True)
        )
        if sum(len(factors.a) for factors in experts.values()) < part.experts * rank:
            all_a[...] = all_b[...] = 0
        for expert, (a, b, scale) in experts.items():
            all_a[expert, : len(a)] = a[:, span(name, part.inputs, a.shape[1])]
            scaled = b[span(name, part.outputs, len(b))].astype(np.float32) * np.float32(scale)
            all_b[expert, : len(a)] = np.ascontiguousarray(scaled.T)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(pack, by_part))
    return entries, values
