"""LoRA on the CPU. A task is one token, or one token in one expert, whatever the batch."""

from sluice.kernels.cpu_ops.jit.language import Floats, Ints, Kernel, SizeArgument
from sluice.kernels.cpu_ops.jit.thread_pool import KernelThreadPool
from sluice.kernels.cpu_ops.jit.values import Value
from sluice.kernels.layers import LoraTarget
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.state.adapters import UNIT, AdapterState, PartEntry

# The places of the pairs once they are sorted, their experts, and how many a token has.
SortedPairs = tuple[Tensor, Tensor | Pointer, int]


def add_part(
    k: Kernel,
    task: Value,
    out: Floats,
    x: Floats,
    store: Floats,
    entries: Ints,  # the part's, in the first slot
    slots: Ints,
    places: Ints,
    choices: Ints,
    chosen: SizeArgument,
    parts: SizeArgument,
    inputs: SizeArgument,
    width: SizeArgument,
    stride: SizeArgument,  # of `out`
) -> None:
    slot, row, expert = slots[task // chosen], k.variable(task), k.variable(0)
    with k.when(places.given):
        row.set(places[task])
        expert.set(choices[task])
    with k.when(slot >= 0):
        entry = entries + parts * slot * PartEntry.WIDTH
        out, x, rank = out + row * stride, x + row * inputs, entry[PartEntry.RANK]
        a, b = (store + k.number(UNIT) * entry[column] for column in (PartEntry.A, PartEntry.B))
        for line in k.range(expert * rank, (expert + 1) * rank):
            products = k.vector()
            for vec in k.slices(inputs):
                products.add_product(x[vec], (a + line * inputs)[vec])
            low = products.sum()
            for vec in k.slices(width):
                out[vec] += (b + line * width)[vec] * low


def add_adapters(
    pool: KernelThreadPool,
    state: AdapterState,
    out: Tensor,
    x: Tensor,
    target: LoraTarget | None,
    pairs: SortedPairs | None = None,
) -> None:
    """Add the step's adapters' deltas to a layer's result, in place."""
    if not (target := state.active(target)):
        return
    (tokens, inputs), start = x.shape, out.data_ptr()
    routing = (pairs[0].data_ptr(), pairs[1].data_ptr(), pairs[2]) if pairs else (0, 0, 1)
    for part, width in enumerate(target.widths, target.first):
        entries = state.tables["lora parts"].pointer.address + 4 * part * PartEntry.WIDTH
        pool.launch(
            add_part, tokens, tokens * state.bounds.rank * (inputs + width),
            start, x.data_ptr(), state.memory.address, entries, state.address("lora slots"),
            *routing, state.bounds.parts, inputs, width, out.shape[1],
        )  # fmt: skip
        start += 4 * width
