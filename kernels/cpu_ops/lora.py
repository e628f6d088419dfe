"""LoRA on the CPU. A task is one token, or one in an expert or a head, whatever the batch."""

from sluice.kernels.cpu_ops.jit.language import Floats, Ints, Kernel, SizeArgument
from sluice.kernels.cpu_ops.jit.thread_pool import KernelThreadPool
from sluice.kernels.cpu_ops.jit.values import Value
from sluice.kernels.layers import Columns, LoraTarget
from sluice.kernels.runtime.base import Pointer, Tensor
from sluice.kernels.state.adapters import UNIT, AdapterState, HeadFactor, PartEntry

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


def add_head(
    k: Kernel,
    task: Value,
    out: Floats,
    x: Floats,
    store: Floats,
    entries: Ints,  # the part's, in the first slot
    slots: Ints,
    parts: SizeArgument,
    heads: SizeArgument,
    out_width: SizeArgument,  # of a head
    x_width: SizeArgument,
    stride: SizeArgument,  # of x
    *,
    factors: tuple[HeadFactor, HeadFactor],
) -> None:
    token, head = task // heads, task % heads
    with k.when((slot := slots[token]) >= 0):
        entry = entries + parts * slot * PartEntry.WIDTH
        out, x = out + task * out_width, x + token * stride + head * x_width
        down, up = (
            store + k.number(UNIT) * entry[int(one.is_b)] + one.start + head * one.step
            for one in factors
        )
        for line in k.range(0, entry[PartEntry.RANK]):
            products = k.vector()
            for vec in k.slices(factors[0].width):
                products.add_product(x[vec], (down + line * factors[0].stride)[vec])
            low = products.sum()
            for vec in k.slices(factors[1].width):
                out[vec] += (up + line * factors[1].stride)[vec] * low


def add_by_head(
    pool: KernelThreadPool,
    state: AdapterState,
    out: Tensor,
    x: Columns,
    target: LoraTarget | None,
    heads: int,
    factors: tuple[HeadFactor, HeadFactor],
) -> None:
    """Add the deltas of latent attention's up-projection to each head of `out`, in place."""
    if target := state.active(target):
        tasks = out.shape[0] * heads
        entries = state.tables["lora parts"].pointer.address + 4 * target.first * PartEntry.WIDTH
        pool.launch(
            add_head, tasks, tasks * state.bounds.rank * sum(one.width for one in factors),
            out.data_ptr(), x.of.data_ptr() + 4 * x.start, state.memory.address, entries,
            state.address("lora slots"), state.bounds.parts, heads, out.shape[1] // heads,
            x.width // heads, x.of.shape[1], factors=factors,
        )  # fmt: skip
