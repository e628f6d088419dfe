"""Which part of each tensor a rank holds.

A rank's model is an ordinary one, built from `ModelConfig.share`, in which each layer has fewer
heads and a narrower MLP. Each of its tensors is then either whole, or smaller than the checkpoint's
along one axis, and is cut there, in equal parts. Only the slices of routed experts may differ in
width. Layers that are cut by their inputs give partial sums, which `all_reduce.py` adds up.
"""

from collections import ChainMap

import numpy as np

from sluice.kernels.runtime.base import FP8, Tensor
from sluice.services.worker.tensor_parallel.group import RankGroup
from sluice.services.worker.weights.fp8 import as_served, served_tensors
from sluice.services.worker.weights.load import (
    TensorReader,
    fill_parameters,
    for_each_tensor,
    tensor_digests,
)
from sluice.services.worker.weights.parameters import Parameters, is_weight_scale, weight_of
from sluice.shared.model.checkpoint_id import TensorHashes


class Shard:
    """Cuts whole tensors to one rank's share.

    `whole` and `own` are the MetaParameters of the model and of that share. `experts` has each
    rank's slice of the routed experts' inner width.
    """

    def __init__(
        self, group: RankGroup, whole: Parameters, own: Parameters, experts: list[range]
    ) -> None:
        self.group = group
        self.whole = whole
        self.own = own
        self._experts = experts

    def load(self, params: Parameters, reader: TensorReader) -> TensorHashes:
        """Fill this rank's parameters from a reader of whole tensors, on every rank at once.

        The hashes are of the whole tensors, so they do not depend on the number of ranks, which
        share the work of them.
        """
        group, whole = self.group, self.whole
        weights = sorted(name for name in whole.named if not is_weight_scale(name))
        # Dealt out by size, as neighbours by name would give one rank all the biases.
        weights.sort(key=lambda name: whole.named[name].nbytes)
        mine = set(weights[group.rank :: group.size])

        def digest(weight: str) -> TensorHashes:
            return tensor_digests(served_tensors(whole, reader, weight)) if weight in mine else {}

        with group.failing_together():
            fill_parameters(params, self.cut(reader), progress=group.rank == 0)
            own = dict(pair for one in for_each_tensor(whole, digest) for pair in one.items())
        return dict(ChainMap(*group.gather(own, TensorHashes)))

    def cut(self, reader: TensorReader) -> TensorReader:
        """Return a reader of this rank's slice of each tensor."""

        def read(name: str) -> np.ndarray:
            # A row's scale depends on all of the row, so such a weight is quantised whole.
            weight = weight_of(name)
            if self.whole.named[weight].dtype == FP8 and self._gives_partial_sums(weight):
                return as_served(self.whole, reader, name)[self._slices(name)]
            if not (values := reader(name)).size:  # it is tied
                return values
            values = values[self._slices(name)]
            return np.zeros_like(values) if self.group.rank and self._is_summed(name) else values

        return read

    def paste(self, name: str, values: np.ndarray, whole: np.ndarray) -> None:
        """Write this rank's slice into a whole tensor. Of ranks with one slice, the first does."""
        if not values.size:
            return
        if self.group.rank % max(self.group.size * values.size // whole.size, 1) == 0:
            whole[self._slices(name)] = values.reshape(self.own.named[name].shape)

    def scattered_weights(self, params: Parameters) -> list[Tensor]:
        """List the codes of this rank's weights that, with `desc_act`, read every rank's inputs."""
        ordered = (name for name, format in self.whole.four_bit.items() if format.ordered)
        return [params.named[name].tensor for name in ordered if self._gives_partial_sums(name)]

    def span(self, name: str, own: int, whole: int) -> slice:
        """Return where this rank's `own` elements lie on an axis of a tensor, or of a module."""
        rank = self.group.rank
        if ".experts." in name and own != whole:
            first = whole * self._experts[rank].start // self._experts[-1].stop
        else:
            first = rank * (whole // own) // self.group.size * own
        return slice(first, first + own)

    def _slices(self, name: str) -> tuple[slice, ...]:
        axes = zip(self.own.named[name].shape, self.whole.named[name].shape, strict=True)
        return tuple(self.span(name, own, whole) for own, whole in axes)

    def _gives_partial_sums(self, weight: str) -> bool:
        return self.own.named[weight].shape[1:] != self.whole.named[weight].shape[1:]

    def _is_summed(self, name: str) -> bool:
        """True for the bias of a row-parallel layer, which only one rank may add."""
        weight = name.removesuffix(".bias") + ".weight"
        return weight in self.whole.named and self._gives_partial_sums(weight)
