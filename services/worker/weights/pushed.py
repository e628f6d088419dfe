"""Takes a trainer's tensors, under its own names and types, into a sink."""

import re
from collections.abc import Callable, Collection
from typing import Protocol

import numpy as np

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.runtime.device import Device
from sluice.services.worker.weights.four_bit.assembly import (
    FourBitAssembly,
    LazyTensor,
    other_format,
)
from sluice.services.worker.weights.fp8 import kv_scale, served_scales, widened, widening_scales
from sluice.services.worker.weights.load import name_some
from sluice.services.worker.weights.parameters import (
    KV_SCALES,
    Parameters,
    is_weight_scale,
    weight_of,
)
from sluice.services.worker.weights.raw import RawTensor
from sluice.services.worker.weights.renames import LAYER, STACKED
from sluice.services.worker.weights.sink import WeightSink
from sluice.shared.errors import SluiceError
from sluice.shared.model.weight_formats import SCALE

WHERE = "the push"
FLOATS = {np.dtype(np.float64), *NUMPY_TYPES.values()} - {
    NUMPY_TYPES["int32"],
    NUMPY_TYPES["uint8"],
}
# These are not among a model's named_parameters().
BUFFERS = (".e_score_correction_bias", ".layer_scalar", *KV_SCALES)


class TensorSink(Protocol):
    """Where a receiver leaves whole tensors. Each call has copied the bytes when it returns.

    Neither raises for a bad tensor, so that the receiver goes on and the trainer is not left
    waiting in a broadcast. The error is reported once the order is done.
    """

    def put(self, name: str, values: np.ndarray) -> None: ...

    def put_from(
        self, name: str, dtype: np.dtype, shape: tuple[int, ...], address: int, device: Device
    ) -> None:
        """Take contiguous memory, by copies on the stream of `device`."""


class PushedTensors:
    """Renames and checks the tensors of one push, and knows which are still to come."""

    def __init__(
        self, meta_params: Parameters, mtp_layers: range, open_sink: Callable[[], WeightSink]
    ) -> None:
        """The sink is opened for the first tensor that is served."""
        self.came: set[str] = set()  # by their served names, or as pieces of 4-bit weights
        self._params = meta_params
        self._mtp_layers = mtp_layers
        self._open_sink = open_sink
        self._sink: WeightSink | None = None
        self._quantised: set[str] = set()  # the scales that the sink has made itself
        self._halves: dict[str, np.ndarray] = {}  # of FP8 weights and scales that are to be widened
        self._four_bit = FourBitAssembly(meta_params, meta_params.quantization, WHERE)
        self._unpacked: set[str] = set()  # the served tensors that pieces have made

    @property
    def sink(self) -> WeightSink:
        self._sink = self._sink or self._open_sink()
        return self._sink

    @property
    def unsent(self) -> set[str]:
        return self._params.named.keys() - self.came - self._quantised - self._unpacked

    def is_optional(self, name: str) -> bool:
        """True for what a push may leave out: a buffer, a tied head, a tower or MTP's head."""
        params = self._params
        is_apart = params.names.in_tower(name) or params.names.in_draft_head(name)
        return name.endswith(BUFFERS) or name in params.ties or is_apart

    def first_served_name(self, name: str) -> set[str]:
        """Name the first weight that a trainer's tensor stands for, if any, whatever its shape."""
        if self._four_bit.piece_of(name := self._params.names.renamed(name), NUMPY_TYPES["uint8"]):
            return {name}  # whatever its type
        if stack := STACKED.fullmatch(name):
            name = f"{stack[1]}.0.{stack[2].partition('_')[0]}_proj.weight"
        return {name} & self._params.named.keys()

    def served_parts(self, name: str, tensor: RawTensor) -> dict[str, RawTensor]:
        """Return what a trainer's tensor holds, by served name, with names and shapes checked."""
        params = self._params
        name = params.names.renamed(name)
        layer = LAYER.match(name)
        is_mtp = layer and int(layer[1]) in self._mtp_layers
        if (is_mtp and not params.names.in_draft_head(name)) or not params.names.is_served(name):
            return {}
        if name.startswith(tuple(params.ignored_modules)):
            return {}
        if not tensor.nbytes and name not in params.named:
            return {}  # for a model with no shared experts, transformers has empty ones
        if piece := self._four_bit.piece_of(name, tensor.dtype):
            stack = piece.module + piece.packing.STACKED_AS
            if stack not in params.named and not params.names.splitter(stack):
                raise _unknown(name)
            return {name: tensor} if self._four_bit.is_needed(piece, tensor) else {}
        if tensor.dtype not in FLOATS:
            raise SluiceError(f"The push has {name} as {tensor.dtype}, which is no float type.")
        if STACKED.fullmatch(name) and tensor.shape[:1] > (len(params.named),):
            raise SluiceError(f"{name} in the push has more experts than the served model.")
        if name.endswith(("_scale", "_scale_inv")) and not name.endswith(".std_scale"):
            return self._scales(name, tensor.to_array())
        if params.names.splitter(name):  # its parts need not lie one after another
            views = params.names.served({name: tensor.to_array()}, WHERE)
            parts = {own: RawTensor.of(view) for own, view in views.items()}
            for own, part in parts.items():
                self._check_weight(own, part)
            return parts
        parts, start = {}, 0
        outline = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
        for own, view in (params.names.served({name: outline}, WHERE) or {name: outline}).items():
            parts[own] = tensor.part(start, view.shape)
            start += view.nbytes
            self._check_weight(own, parts[own])
        return parts

    def put(self, name: str, tensor: RawTensor) -> None:
        """Put one of `served_parts` into the sink."""
        weight, is_fp8 = weight_of(name), tensor.dtype == NUMPY_TYPES[FP8]
        if name in self.came or name in self._unpacked:
            raise SluiceError(f"The push has {name} twice.")
        self.came.add(name)
        if piece := self._four_bit.piece_of(name, tensor.dtype):
            return self._put_unpacked(self._four_bit.add(piece, tensor.to_array()))
        if name == weight and self._params.named[name].dtype == FP8:
            if not is_fp8:
                self._quantised.add(name + SCALE)
        elif weight in self._params.widened and (is_fp8 or name != weight):
            return self._widen(name, tensor.to_array())
        if weight + SCALE in self._quantised and weight + SCALE in self.came:
            raise SluiceError(f"The push has a scale for {weight}, which is not in FP8.")
        self.sink.put(name, tensor)

    def forget(self, names: Collection[str]) -> None:
        """Treat these tensors as not sent."""
        pieces, unpacked = self._four_bit.forget(names)
        self._unpacked -= unpacked
        names = {*names, *pieces, *unpacked}
        made = {name + SCALE for name in names} & self._quantised
        if self._sink:
            self._sink.forget({*names, *made} & self._params.named.keys())
        self._halves = {name: half for name, half in self._halves.items() if name not in names}
        self._quantised -= made
        self.came -= set(names)

    def check(self) -> None:
        if self._sink:
            self._sink.check()

    def problem(self, partial: bool) -> str | None:
        """Say what the push still lacks. A partial one lacks only the rest of a begun weight."""
        unsent = self.unsent
        lacking = {name for name in unsent if not (partial or self.is_optional(name))}
        lacking |= {name for name in unsent if _other_half(name) in self.came}
        lacking |= {_other_half(name) for name in self._halves}
        lacking = self._four_bit.lacking() or lacking
        return f"The push lacks {name_some(lacking)}." if lacking else self._four_bit.disorder()

    def close(self, reason: str) -> None:
        if self._sink:
            self._sink.close(reason)

    def _check_weight(self, name: str, tensor: RawTensor) -> None:
        if (param := self._params.named.get(name)) is None:
            raise _unknown(name)
        if format := self._params.four_bit.get(name.rpartition(".weight")[0] + ".weight"):
            raise other_format(name, str(tensor.dtype), format, WHERE)
        if tensor.shape != param.shape:
            raise SluiceError(
                f"{name} in the push has the shape {tensor.shape}, and the served model's has "
                f"{param.shape}."
            )
        is_narrower = tensor.dtype == NUMPY_TYPES[FP8] and param.dtype != FP8
        if is_narrower and name not in self._params.widened:
            raise SluiceError(f"The push has {name} in FP8, which is served as {param.dtype}.")

    def _scales(self, name: str, values: np.ndarray) -> dict[str, RawTensor]:
        params, stored = self._params, {name: values}
        if stack := STACKED.fullmatch(name):  # one scale may stand for those of all experts
            last = re.compile(rf"{re.escape(stack[1])}\.\d+\.down_proj\.weight")
            experts = sum(1 for other in params.named if last.fullmatch(other))
            stored[f"{stack[1]}.{stack[2]}_proj"] = np.empty((experts, 0, 0))
        scales = {}
        for own, part in params.names.served(stored, WHERE).items():
            if own.endswith(KV_SCALES):
                if own in params.named:  # wider KV needs none
                    scales[own] = kv_scale(own, part, WHERE)
            elif is_weight_scale(own) and own in params.named:
                scales[own] = served_scales(weight_of(own), part, params, WHERE)
            elif is_weight_scale(own) and weight_of(own) in params.widened:
                scales[own] = widening_scales(weight_of(own), part, params, WHERE)
            elif part.size:
                raise _unknown(own)
        return {own: RawTensor.of(part) for own, part in scales.items()}

    def _put_unpacked(self, tensors: dict[str, LazyTensor]) -> None:
        for name, lazy in tensors.items():
            if name in self._unpacked:
                raise SluiceError(f"The push has {name} twice.")
            if name not in self._params.named:
                raise _unknown(name)
            if lazy.shape != (shape := self._params.named[name].shape):
                raise SluiceError(f"{name} in the push unpacks to {lazy.shape}, not to {shape}.")
            self._unpacked.add(name)
            self.sink.put(name, RawTensor.of(lazy.read()))

    def _widen(self, name: str, values: np.ndarray) -> None:
        """Hold a weight or its scales until the other has come, and then put their product."""
        self._halves[name], weight = values, weight_of(name)
        if _other_half(name) in self._halves:
            product = widened(self._halves.pop(weight), self._halves.pop(weight + SCALE))
            self.sink.put(weight, RawTensor.of(product))


def _other_half(name: str) -> str:
    return weight_of(name) if is_weight_scale(name) else name + SCALE


def _unknown(name: str) -> SluiceError:
    return SluiceError(f"The push has {name[:200]}, which the served model has not.")
