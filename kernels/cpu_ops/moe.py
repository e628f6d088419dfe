"""The kernels around the experts' matmuls. A pair is a token and one of the experts that it chose.

Pairs are sorted by expert, so that each expert's weights are read once. A token's results are then
summed in the order of its own choices, wherever they were computed.
"""

import math

from sluice.kernels.cpu_ops.elementwise import copy
from sluice.kernels.cpu_ops.jit.language import (
    Array,
    Floats,
    Ints,
    Kernel,
    SizeArgument,
    exp,
    sigmoid,
)
from sluice.kernels.cpu_ops.jit.values import Value
from sluice.kernels.cpu_ops.matmul import GROUP
from sluice.kernels.cpu_ops.sampler import LogitsRow
from sluice.kernels.layers import Routing


def route(
    k: Kernel,
    token: Value,
    choices: Ints,
    weights: Floats,
    logits: Floats,
    bias: Floats,
    output_scales: Floats,
    *,
    routing: Routing,
) -> None:
    count, chosen = routing.experts, routing.chosen
    own = LogitsRow(k, logits + token * count, k.number(count))
    scores, merits = k.local(count), k.local(count)
    if routing.scoring == "softmax":
        top = own.top()
        total = own.sum(lambda vec: exp(own.read(vec) - top))
    for vec in k.slices(count):
        x = own.values[vec]
        scores[vec] = exp(x - top) / total if routing.scoring == "softmax" else sigmoid(x)
        merits[vec] = scores[vec]
        with k.when(bias.given):
            merits[vec] += bias[vec]
    if routing.chosen_groups < routing.groups:
        _keep_best_groups(k, merits, routing)

    choices, weights, mass = choices + token * chosen, weights + token * chosen, k.variable(0.0)
    for place in k.range(0, chosen):
        choices[place] = expert = _take_best(k, merits, count)
        mass += scores[expert]
    for place in k.range(0, chosen):
        score = scores[choices[place]]
        weights[place] = (score / (mass + 1e-20) if routing.normalize else score) * routing.scale
        with k.when(output_scales.given):
            weights[place] *= output_scales[choices[place]]


def sort(
    k: Kernel,
    _: Value,
    places: Ints,  # of each pair, once sorted
    groups: Ints,  # for the matmul; those that are left over have no tokens
    choices: Ints,
    pairs: SizeArgument,
    most_groups: SizeArgument,
    *,
    experts: int,
) -> None:
    counts, first, group = k.local(experts, "int32"), k.variable(0), k.variable(0)
    for expert in k.range(0, experts):
        counts[expert] = 0
    for pair in k.range(0, pairs):
        counts[choices[pair]] += 1
    for expert in k.range(0, experts):
        end, counts[expert] = first + counts[expert], first
        for start in k.range(first.get(), end, GROUP):
            for column, value in enumerate((start, (end - start).min(GROUP), expert)):
                groups[3 * group + column] = value
            group += 1
        first.set(end)
    for unused in k.range(3 * group, 3 * most_groups):
        groups[unused] = 0
    for pair in k.range(0, pairs):
        places[pair] = counts[choices[pair]]
        counts[choices[pair]] += 1


def spread(
    k: Kernel,
    pair: Value,
    out: Floats,
    x: Floats,
    places: Ints,
    width: SizeArgument,
    chosen: SizeArgument,
) -> None:
    copy(k, out + places[pair] * width, x + pair // chosen * width, width)


def mix(
    k: Kernel,
    token: Value,
    out: Floats,
    results: Floats,
    places: Ints,
    weights: Floats,
    shared: Floats,
    shared_logits: Floats,
    width: SizeArgument,
    chosen: SizeArgument,
) -> None:
    share = k.variable(1.0)
    with k.when(shared_logits.given):
        share.set(sigmoid(shared_logits[token]))
    for vec in k.slices(width):
        total = k.vector()
        for pair in k.range(token * chosen, (token + 1) * chosen):
            total.add_product(weights[pair], (results + places[pair] * width)[vec])
        with k.when(shared.given):
            total += (shared + token * width)[vec] * share
        (out + token * width)[vec] = total


def _keep_best_groups(k: Kernel, merits: Array, routing: Routing) -> None:
    size, ranks = routing.experts // routing.groups, k.local(routing.groups)
    for group in k.range(0, routing.groups):
        best, second = k.variable(-math.inf), k.variable(-math.inf)
        for expert in k.range(group * size, (group + 1) * size):
            second.set(merits[expert].min(best).max(second))
            best.set(merits[expert].max(best))
        ranks[group] = best + second if size > 1 else best
    for _ in k.range(0, routing.chosen_groups):
        _take_best(k, ranks, routing.groups)
    for expert in k.range(0, routing.experts):
        merits[expert] = merits[expert].where(ranks[expert // size] == -math.inf, -math.inf)


def _take_best(k: Kernel, values: Array, count: int) -> Value:
    """Find the first highest value, set it to -inf and return its index, valid even among NaNs."""
    best, index = k.variable(-math.inf), k.variable(0)
    for candidate in k.range(0, count):
        index.set(candidate.where(values[candidate] > best, index))
        best.set(values[candidate].max(best))
    values[index] = -math.inf
    return index.get()
