"""Puts 4-bit weights together from their pieces, which come in any order, and converts them.

A weight whose layer is served in 4 bits is repacked, if that format can hold it exactly. One whose
layer is not, such as a router, a head or a projection of latent attention, is widened. Nothing is
ever quantised to 4 bits here: that takes calibration.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sluice.services.worker.weights.four_bit.packings import PACKINGS, StoredWeight
from sluice.services.worker.weights.parameters import Parameters
from sluice.services.worker.weights.raw import RawTensor
from sluice.shared.errors import SluiceError
from sluice.shared.model.quantization import FormatRule, Quantization
from sluice.shared.model.weight_formats import FourBit

UNREAD = (".weight_shape", ".input_global_scale")  # inputs stay in 16 bits


class WeightPiece(NamedTuple):
    """One of the tensors in which a module's 4-bit weight is stored."""

    module: str
    suffix: str
    packing: type[StoredWeight]
    format: FourBit  # by the config


class LazyTensor(NamedTuple):
    """A served tensor that is converted when it is read."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class FourBitAssembly:
    """The 4-bit weights of one checkpoint or push, whose config says `quantization`."""

    def __init__(
        self, params: Parameters, quantization: Quantization | None, where: Path | str
    ) -> None:
        self.made: dict[str, list[str]] = {}  # a complete module's served tensors
        self._params = params
        self._quantization = quantization if quantization and quantization.four_bit else None
        self._where = where
        self._rules: dict[str, FormatRule] = {}
        self._held: dict[str, dict[str, np.ndarray]] = {}  # by module and suffix
        self._needed: dict[str, set[str]] = {}  # the names of a module's pieces
        self._orders: dict[str, bytes] = {}  # hashed, by served weight

    def piece_of(self, name: str, dtype: np.dtype) -> WeightPiece | None:
        """Tell which piece a renamed tensor is, if any."""
        if not self._quantization or (name.endswith(".weight") and dtype != np.uint8):
            return None
        stack = re.fullmatch(r"(.*_proj)_(?:blocks|scales)", name)
        module = stack[1] if stack else name.rpartition(".")[0]
        if module not in self._rules:
            rule = self._quantization.rule_of(*self._params.names.stored_modules(module))
            self._rules[module] = rule or self._quantization.four_bit[0]
        rule, suffix = self._rules[module], name.removeprefix(module)
        if not (rule.packing and isinstance(rule.format, FourBit)):
            return None
        kind = PACKINGS[rule.packing]
        known = kind.CODES, kind.SCALES, kind.ZEROS, kind.GROUPS, kind.GLOBAL, *UNREAD
        return (
            WeightPiece(module, suffix, kind, rule.format) if suffix and suffix in known else None
        )

    def is_needed(self, piece: WeightPiece, tensor: RawTensor) -> bool:
        """False for a piece that says nothing. Refuse one that says what the config does not."""
        if piece.suffix in piece.packing.pieces_for(piece.format):
            return True
        if piece.suffix not in UNREAD:
            values = tensor.to_array().reshape(-1)
            is_groups = piece.suffix == piece.packing.GROUPS
            if (np.diff(values) < 0).any() if is_groups else values.any():
                raise SluiceError(
                    f"{piece.module}{piece.suffix} in {self._where} has no place in "
                    f"{piece.format.description}, which the quantization_config asks for."
                )
        return False

    def add(self, piece: WeightPiece, values: np.ndarray) -> dict[str, LazyTensor]:
        """Take a needed piece. With a module's last, return its tensors by served name."""
        module, needed = piece.module, piece.packing.pieces_for(piece.format)
        self._needed[module] = {module + suffix for suffix in needed}
        self._held.setdefault(module, {})[piece.suffix] = values
        if self._held[module].keys() != needed:
            return {}
        try:
            stored = piece.packing(self._held.pop(module))
            order = sha256(stored.order.data).digest() if piece.format.ordered else b""
        except ValueError as error:
            raise SluiceError(
                f"The tensors of {module} in {self._where} make no weight in "
                f"{piece.format.description}: {error}."
            ) from error
        every_row = np.arange(stored.rows, dtype=np.int32).reshape(*stored.stack, 1)
        parts = self._params.names.served({module + stored.STACKED_AS: every_row}, self._where)
        tensors: dict[str, LazyTensor] = {}
        for name, rows in parts.items():
            tensors |= self._converted(name, stored, rows[:, 0])
            self._orders[name] = order
        self.made[module] = list(tensors)
        return tensors

    def forget(self, names: Collection[str]) -> tuple[set[str], set[str]]:
        """Drop these pieces. Return the pieces and served tensors of the modules that it undoes."""
        pieces, served, names = set(), set(), set(names)
        for module, needed in self._needed.items():
            if module in self.made and needed & names:
                pieces |= needed
                served.update(self.made.pop(module))
            for name in needed & names:
                self._held.get(module, {}).pop(name.removeprefix(module), None)
        self._held = {module: held for module, held in self._held.items() if held}
        self._orders = {name: order for name, order in self._orders.items() if name not in served}
        return pieces, served

    def lacking(self) -> set[str]:
        """Name the pieces that begun modules lack."""
        held = {module + suffix for module, own in self._held.items() for suffix in own}
        return {name for module in self._held for name in self._needed[module]} - held

    def disorder(self) -> str | None:
        """Say which weights run as one, and were not all given their inputs in one order."""
        for name, first in self._params.same_order.items():
            if self._orders.get(name) != self._orders.get(first):
                return (
                    f"{name} and {first} run as one, so with desc_act {self._where} must have "
                    "both, with the same g_idx."
                )
        return None

    def _converted(
        self, name: str, stored: StoredWeight, rows: np.ndarray
    ) -> dict[str, LazyTensor]:
        shape, param = (len(rows), stored.inputs), self._params.named.get(name)
        if not (format := self._params.four_bit.get(name)):
            return {name: LazyTensor(shape, partial(stored.widened, rows))}
        if param and shape != (wanted := (param.shape[0], 8 * param.shape[1])):
            raise SluiceError(
                f"{name} in {self._where} has the shape {shape} once unpacked; config.json "
                f"implies {wanted}."
            )
        if not format.holds(stored.format):
            raise other_format(name, f"in {stored.format.description}", format, self._where)
        return {
            name + suffix: LazyTensor(shape, partial(stored.served, format, suffix, rows))
            for suffix, (shape, _) in format.tensors(*shape).items()
        }


def other_format(name: str, found: str, served: FourBit, where: Path | str) -> SluiceError:
    return SluiceError(
        f"{name} in {where} is {found}, and it is served in {served.description}. Sluice does not "
        "quantise to 4 bits: save it in that format, or start a server on this checkpoint."
    )


def take_four_bit(
    stored: dict[str, np.ndarray],
    params: Parameters,
    quantization: Quantization | None,
    folder: Path,
) -> dict[int, Callable[[], np.ndarray]]:
    """Replace a checkpoint's pieces by stand-ins for served tensors, with a shape but no memory.

    Return the reader of each stand-in, by its `id`.
    """
    assembly = FourBitAssembly(params, quantization, folder)
    lazy: dict[str, LazyTensor] = {}
    for name in list(stored):
        if piece := assembly.piece_of(params.names.renamed(name), stored[name].dtype):
            if assembly.is_needed(piece, RawTensor.of(values := stored.pop(name))):
                lazy |= assembly.add(piece, values)
        elif stored[name].dtype.kind in "iu":
            raise SluiceError(
                f"The checkpoint in {folder} stores {name} as {stored[name].dtype}, which is part "
                "of no 4-bit weight that its quantization_config describes."
            )
    if lacking := assembly.lacking():
        raise SluiceError(f"The checkpoint in {folder} lacks {min(lacking)}.")
    for name in list(stored) if lazy else ():
        own = params.names.renamed(name)
        if own in lazy:
            raise SluiceError(f"The checkpoint in {folder} has {own} under two names.")
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        is_bias = own.endswith(".bias") and own.removesuffix(".bias") in assembly.made
        is_spare = is_bias and own not in params.named and not params.names.splitter(own)
        if is_spare and not RawTensor.of(stored[name]).to_array().any():
            del stored[name]
    if lazy and (problem := assembly.disorder()):
        raise SluiceError(problem)
    stored |= {name: np.broadcast_to(np.float32("nan"), one.shape) for name, one in lazy.items()}
    return {id(stored[name]): one.read for name, one in lazy.items()}
