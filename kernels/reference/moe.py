"""Experts in Paddle, for the CPU: each chosen expert runs once, on the tokens that chose it."""

from typing import Any, Protocol

import numpy as np
import paddle

from sluice.kernels.four_bit import FourBitWeight
from sluice.kernels.layers import Experts, Linear, Routing
from sluice.kernels.reference.arrays import to_paddle
from sluice.kernels.runtime.base import Tensor


class LinearOps(Protocol):
    """The two ops that the experts are computed with. `routed` is x's tokens and their expert."""

    def linear(self, x: Tensor, linear: Linear, *routed: Any) -> Tensor: ...

    def gated_linear(self, x: Tensor, linear: Linear, *routed: Any) -> Tensor: ...


def mix(ops: LinearOps, x: Tensor, routed: Tensor, experts: Experts) -> tuple[Tensor, np.ndarray]:
    """Return each token's weighted sum over its experts, and those. The router reads `routed`."""
    router = Linear(experts.router, experts.router_bias, lora=experts.router_lora)
    logits = ops.linear(routed, router).numpy()
    bias = None if experts.bias is None else experts.bias.numpy()
    chosen, weights = route(logits, experts.routing, bias)
    if experts.output_scales is not None:
        weights = weights * experts.output_scales.numpy()[chosen]
    out, count = np.zeros(x.shape, np.float32), experts.routing.experts
    for expert in np.unique(chosen).tolist():
        tokens, places = np.nonzero(chosen == expert)
        own = paddle.gather(x, to_paddle(tokens))
        inner = ops.gated_linear(own, _one(experts.gate_up, expert, count), tokens, expert)
        result = ops.linear(inner, _one(experts.down, expert, count), tokens, expert)
        out[tokens] += np.from_dlpack(result) * weights[tokens, places, None]
    return to_paddle(out), chosen


def route(
    logits: np.ndarray, routing: Routing, bias: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Choose each token's experts and their weights, both [tokens, chosen]."""
    if routing.scoring == "softmax":
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    else:
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-logits))
    merits = scores if bias is None else scores + bias
    if routing.chosen_groups < routing.groups:
        grouped = merits.reshape(len(merits), routing.groups, -1).copy()
        ranked = best_first(np.sort(grouped, axis=2)[..., -2:].sum(axis=2))
        grouped[np.arange(len(merits))[:, None], ranked[:, routing.chosen_groups :]] = -np.inf
        merits = grouped.reshape(merits.shape)
    chosen = best_first(merits)[:, : routing.chosen]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if routing.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + np.float32(1e-20)
    return chosen, weights * np.float32(routing.scale)


def best_first(scores: np.ndarray) -> np.ndarray:
    """Sort each row's column indices by falling score. Ties go to the lower index."""
    return np.argsort(-scores, axis=1, kind="stable")


def _one(stack: Linear, expert: int, count: int) -> Linear:
    def rows(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if isinstance(tensor, FourBitWeight):
            return tensor.expert(expert, count)
        size = tensor.shape[0] // count
        return tensor[expert * size : (expert + 1) * size]  # a view

    return stack._replace(
        weight=rows(stack.weight), bias=rows(stack.bias), scales=rows(stack.scales)
    )
