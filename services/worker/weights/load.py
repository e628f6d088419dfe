"""Filling a model's parameters from a checkpoint or from a seed, and the digest of what went in."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.weights.checkpoint import read_checkpoint, safe_copy, same_bytes
from sluice.services.worker.weights.four_bit.assembly import other_format, take_four_bit
from sluice.services.worker.weights.four_bit.dummy import DummyFourBit
from sluice.services.worker.weights.fp8 import (
    served_tensors,
    take_widening_scales,
    widened,
    with_kv_scales,
    with_uniform_scales,
)
from sluice.services.worker.weights.parameters import (
    EMBEDDING,
    HEAD,
    KV_SCALES,
    NO_VALUES,
    Parameters,
    is_weight_scale,
)
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import (
    TensorHashes,
    TensorLabel,
    count_threads,
    cut_into_pieces,
    hash_piece,
    joint_digest,
)
from sluice.shared.model.config import read_model_config
from sluice.shared.model.overrides import NO_OVERRIDES, Overrides
from sluice.shared.model.quantization import read_quantization

log = logging.getLogger(__name__)

T = TypeVar("T")
TensorReader = Callable[[str], np.ndarray]  # by a parameter's name. A tied tensor has NO_VALUES
TensorTaker = Callable[[str, np.ndarray], None]
DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a large matrix repeat each other


def checkpoint_reader(
    folder: Path,
    params: Parameters,
    overrides: Overrides = NO_OVERRIDES,
    tower: TensorReader | None = None,
    draft_head: TensorReader | None = None,
) -> TensorReader:
    """Return a reader of a checkpoint, in which a head that equals the embedding is tied to it."""
    stored = open_checkpoint(folder, params, overrides, tower, draft_head)
    repeats = repeated_tensors(params, stored)
    return lambda name: NO_VALUES if name in repeats else stored(name)


def repeated_tensors(params: Parameters, reader: TensorReader) -> list[str]:
    """Return the names of the tensors that may be tied, and equal the one that they would share."""
    return [name for name, other in params.ties.items() if same_bytes(reader(name), reader(other))]


def open_checkpoint(
    folder: Path,
    params: Parameters,
    overrides: Overrides = NO_OVERRIDES,
    tower: TensorReader | None = None,
    draft_head: TensorReader | None = None,
) -> TensorReader:
    """Open a checkpoint, and refuse it unless it has exactly the model's tensors.

    If it has none of the vision tower's, they come from `tower`, and likewise a draft head's.
    """
    has_config = (folder / "config.json").exists()  # an update may come without
    is_tied = (
        read_model_config(folder, overrides).tie_word_embeddings if has_config else params.ties
    )
    quantization = (has_config and read_quantization(folder, overrides)) or params.quantization
    has_codes = bool(quantization and quantization.four_bit)
    stored = read_checkpoint(folder, params.names.is_served, integers=has_codes)
    unpackers = take_four_bit(stored, params, quantization, folder)
    tensors = params.names.served(stored, folder)
    for name, format in params.four_bit.items():
        if name in tensors and id(tensors[name]) not in unpackers:
            raise other_format(name, str(tensors[name].dtype), format, folder)
    in_tower = list(filter(params.names.in_tower, params.named))
    if in_tower and tensors.keys().isdisjoint(in_tower):
        if tower is None:
            raise SluiceError(
                f"The checkpoint in {folder} lacks the vision tower that its config describes. "
                "--language-model-only serves its text."
            )
        tensors |= {name: tower(name) for name in in_tower}
    absent = _absent_draft_head(tensors, params, folder, draft_head)
    if is_tied:
        _complete_tie(tensors, params)
    tensors = with_kv_scales(with_uniform_scales(tensors, params, folder), params, folder)
    scales = take_widening_scales(tensors, params, folder)
    if missing := params.named.keys() - tensors.keys() - absent:
        raise SluiceError(f"The checkpoint in {folder} lacks {name_some(missing)}.")
    unknown, ignored = tensors.keys() - params.named.keys(), tuple(params.ignored_modules)
    # For a model with no shared experts, transformers saves empty ones.
    if stray := {name for name in unknown if tensors[name].size and not name.startswith(ignored)}:
        raise SluiceError(
            f"The checkpoint in {folder} has {name_some(stray)}, unknown to its config."
        )
    for name, param in params.named.items():
        if name in absent or tensors[name] is NO_VALUES:
            continue
        if tensors[name].shape != param.shape:
            raise SluiceError(
                f"{name} in {folder} has the shape {tensors[name].shape}; "
                f"config.json implies {param.shape}."
            )

    def read(name: str) -> np.ndarray:
        if draft_head and name in absent:
            return draft_head(name)
        if unpack := unpackers.get(id(tensors[name])):
            return unpack()
        return widened(safe_copy(tensors[name]), scales[name]) if name in scales else tensors[name]

    return read


def _absent_draft_head(
    tensors: dict[str, np.ndarray], params: Parameters, folder: Path, other: TensorReader | None
) -> set[str]:
    """Name the tensors of the draft head, if the checkpoint has none of them."""
    names = set(filter(params.names.in_draft_head, params.named))
    if not tensors.keys().isdisjoint(names):
        return set()
    if names and other is None:
        raise SluiceError(
            f"The checkpoint in {folder} lacks the head for mtp drafts, {params.names.draft}*. "
            "transformers leaves it out when it saves a model. Try suffix in --speculative-config."
        )
    return names


def _complete_tie(tensors: dict[str, np.ndarray], params: Parameters) -> None:
    """Fill in the embedding or the head of a tied checkpoint that stores only one of them.

    As in transformers, if both are there each counts. An update may be tied although the served
    model is not: its head is then a copy.
    """
    if EMBEDDING not in tensors and HEAD in tensors:
        tensors[EMBEDDING] = tensors.pop(HEAD)
    if EMBEDDING in tensors:
        tensors.setdefault(HEAD, NO_VALUES if HEAD in params.ties else tensors[EMBEDDING])


def dummy_reader(params: Parameters) -> TensorReader:
    """Return a reader of seeded random weights, for --load-format dummy."""

    @cache
    def stock(size: int) -> np.ndarray:
        return draw(0, (size + DUMMY_PERIOD,))

    def draw(seed: int, shape: tuple[int, ...]) -> np.ndarray:
        rng = np.random.default_rng(seed)
        values = 0.02 * rng.standard_normal(min(math.prod(shape), DUMMY_PERIOD), np.float32)
        return np.resize(values.astype(NUMPY_TYPES[params.dtype]), shape)

    four_bit = DummyFourBit()

    def make(name: str) -> np.ndarray:
        shape, seed = params.named[name].shape, zlib.crc32(name.encode())
        if name in params.ties:
            return NO_VALUES
        module, _, suffix = name.rpartition(".weight")
        if format := params.four_bit.get(f"{module}.weight"):
            return four_bit.tensor(format, suffix, shape, seed)
        if "norm" in name or name.endswith(("layer_scalar", "expert_gains", *KV_SCALES)):
            return np.ones(shape, np.float32)
        if name.endswith("correction_bias"):  # so that tokens spread over the experts
            return np.zeros(shape, np.float32)
        if ".experts." in name:  # there are thousands, so they are views of one draw
            size = math.prod(shape)
            return stock(size)[seed % DUMMY_PERIOD :][:size].reshape(shape)
        return draw(seed, shape)

    return make


def load_weights(params: Parameters, reader: TensorReader, progress: bool = True) -> TensorHashes:
    """Fill every parameter in place, showing progress. Return the hashes of what went in."""
    hashes: TensorHashes = {}

    def hash_it(name: str, values: np.ndarray) -> None:
        hashes.update(tensor_digests({name: values}))

    fill_parameters(params, reader, progress, hash_it)
    return hashes


def fill_parameters(
    params: Parameters, reader: TensorReader, progress: bool, also: TensorTaker | None = None
) -> None:
    """Fill every parameter in place, and show each tensor to `also`."""

    def upload(name: str, values: np.ndarray) -> None:
        if also:
            also(name, values)
        params.runtime.upload(params.named[name].tensor, values, params.named[name].offset)

    for name in params.ties:
        params.set_tied(name, not reader(name).size)
    kind = params.quantization.formats[0].name if params.quantization else params.dtype
    log.info("Loading %.2f GiB of weights as %s", params.nbytes / 2**30, kind)
    read_weights(params, reader, upload, progress)


def read_weights(
    params: Parameters, reader: TensorReader, put: TensorTaker, progress: bool = False
) -> None:
    """Hand each tensor but a tied one to `put`, in the serving type and on several threads."""

    def read(weight: str) -> None:
        if is_weight_scale(weight):  # they come with their weight
            return
        for name, values in served_tensors(params, reader, weight).items():
            if values.size:
                put(name, values)

    results = for_each_tensor(params, read)
    list(_with_progress(results, len(params.named)) if progress else results)


def tensor_digests(tensors: dict[str, np.ndarray], whole: bool = False) -> TensorHashes:
    """Hash each tensor, in pieces unless `whole`. A tied head does not count."""

    def hash_it(name: str, values: np.ndarray) -> bytes:
        label, data = (name, str(values.dtype), values.shape), values.reshape(-1).view(np.uint8)
        pieces = [slice(None)] if whole else cut_into_pieces(data.size)
        return b"".join(piece_digest(label, data[piece]) for piece in pieces)

    digests = {name: hash_it(name, values) for name, values in tensors.items() if values.size}
    return {name: digest for name, digest in digests.items() if digest}


def piece_digest(label: TensorLabel, piece: np.ndarray) -> bytes:
    """Hash a piece's bytes. Empty for none, or for a KV scale of 1, which may be left out."""
    name, dtype, _ = label
    if not piece.size or (name.endswith(KV_SCALES) and piece.view(NUMPY_TYPES[dtype]).item() == 1):
        return b""
    return hash_piece(label, [piece.data])


def former_digest(params: Parameters, reader: TensorReader) -> str:
    """Return the digest by which the last release, which hashed tensors whole, named weights."""
    hashes: TensorHashes = {}
    read_weights(
        params, reader, lambda name, values: hashes.update(tensor_digests({name: values}, True))
    )
    return joint_digest(hashes)


def for_each_tensor(params: Parameters, work: Callable[[str], T]) -> Iterator[T]:
    """Call `work` with each parameter's name, on several threads. Yield the results by name."""
    with ThreadPoolExecutor(count_threads()) as threads:
        yield from threads.map(work, sorted(params.named))


def _with_progress(items: Iterator[T], total: int) -> Iterator[T]:
    if (console := Console(stderr=True)).is_terminal:
        yield from track(items, "Loading weights", total, console=console)
        return
    for count, item in enumerate(items, 1):
        if count % -(-total // 4) == 0:
            log.info("Loaded %d of %d tensors", count, total)
        yield item


def name_some(names: set[str]) -> str:
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more tensors" if rest else first
