"""Filling a model's parameters from a checkpoint or from a seed, and the digest of what went in."""

import hashlib
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.checkpoint import detached, read_checkpoint
from sluice.services.worker.parameters import SCALE, Parameters
from sluice.services.worker.quantized import (
    served_together,
    take_widening_scales,
    widened,
    with_uniform_scales,
)
from sluice.services.worker.spellings import respelled
from sluice.shared.errors import SluiceError

log = logging.getLogger(__name__)

T = TypeVar("T")
Source = Callable[[str], np.ndarray]
DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a large matrix repeat each other


def checkpoint_source(folder: Path, params: Parameters) -> Source:
    """Open a checkpoint, and refuse it unless it has exactly the model's tensors."""
    tensors = with_uniform_scales(respelled(read_checkpoint(folder), folder), params, folder)
    scales = take_widening_scales(tensors, params, folder)
    # Older exports store the rope's frequencies, which the config determines.
    stored = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}
    if missing := params.slots.keys() - stored:
        raise SluiceError(f"The checkpoint in {folder} lacks {_some(missing)}.")
    unknown, ignored = stored - params.slots.keys() - params.ignored, tuple(params.ignored_modules)
    # For a model with no shared experts, transformers saves empty ones.
    if stray := {name for name in unknown if tensors[name].size and not name.startswith(ignored)}:
        raise SluiceError(f"The checkpoint in {folder} has {_some(stray)}, unknown to its config.")
    for name, slot in params.slots.items():
        if tensors[name].shape != slot.shape:
            raise SluiceError(
                f"{name} in {folder} has the shape {tensors[name].shape}; "
                f"config.json implies {slot.shape}."
            )

    def read(name: str) -> np.ndarray:
        return widened(detached(tensors[name]), scales[name]) if name in scales else tensors[name]

    return read


def finite_source(source: Source, dtype: str, params: Parameters | None = None) -> Source:
    """Refuse the weights of a run that has diverged, from which tokens would be drawn at random.

    Values come back in `dtype`, unless they are scales or `params` keeps them in fp32.
    """

    def read(name: str) -> np.ndarray:
        values = source(name)
        if values.dtype == NUMPY_TYPES[FP8]:  # it has no infinity, and one NaN of each sign
            if values.view(np.int8).max() == 0x7F or values.view(np.uint8).max() == 0xFF:
                raise SluiceError(f"The checkpoint's {name} holds NaN.")
            return values
        exact = name.endswith(SCALE) or (params and params.slots[name].dtype == "float32")
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, NUMPY_TYPES["float32" if exact else dtype])
        # As integers, NaNs and infinities lie above every other float of their sign. This needs
        # no second array, and is fast for 16-bit types too.
        for kind, limit in (("i", np.inf), ("u", -np.inf)):
            bits = f"{kind}{values.itemsize}"
            if values.view(bits).max() >= np.array(limit, values.dtype).view(bits):
                raise SluiceError(f"The checkpoint's {name} holds NaN or infinity as {dtype}.")
        return values

    return read


def dummy_source(params: Parameters) -> Source:
    @cache
    def stock(size: int) -> np.ndarray:
        return draw(0, (size + DUMMY_PERIOD,))

    def draw(seed: int, shape: tuple[int, ...]) -> np.ndarray:
        rng = np.random.default_rng(seed)
        values = 0.02 * rng.standard_normal(min(math.prod(shape), DUMMY_PERIOD), np.float32)
        return np.resize(values.astype(NUMPY_TYPES[params.dtype]), shape)

    def make(name: str) -> np.ndarray:
        shape, seed = params.slots[name].shape, zlib.crc32(name.encode())
        if "norm" in name:
            return np.ones(shape, np.float32)
        if name.endswith("correction_bias"):  # so that tokens spread over the experts
            return np.zeros(shape, np.float32)
        if ".experts." in name:  # there are thousands, so they are views of one draw
            size = math.prod(shape)
            return stock(size)[seed % DUMMY_PERIOD :][:size].reshape(shape)
        return draw(seed, shape)

    return make


def load_weights(params: Parameters, source: Source, progress: bool = True) -> str:
    """Fill every slot in place, showing progress. Return the digest."""

    def upload(name: str, values: np.ndarray) -> None:
        params.runtime.upload(params.slots[name].tensor, values, params.slots[name].offset)

    kind = "FP8" if params.quantization else params.dtype
    log.info("Loading %.2f GiB of weights as %s", params.nbytes / 2**30, kind)
    return read_weights(params, source, upload, progress)


def read_weights(
    params: Parameters,
    source: Source,
    put: Callable[[str, np.ndarray], None],
    progress: bool = False,
) -> str:
    """Hand each tensor to `put` in the serving type. Return a digest of all that content."""

    def read(weight: str) -> list[tuple[str, bytes]]:
        if weight.endswith(SCALE):  # they come with their weight
            return []
        digests = []
        for name, values in served_together(params, source, weight).items():
            digests.append((name, tensor_digest(name, values)))
            put(name, values)
        return digests

    results = for_each_tensor(params, read)
    if progress:
        results = _with_progress(results, len(params.slots))
    return joint_digest(results)


def joint_digest(digests: Iterable[list[tuple[str, bytes]]]) -> str:
    by_name = sorted(pair for pairs in digests for pair in pairs)
    return hashlib.sha256(b"".join(digest for _, digest in by_name)).hexdigest()


def tensor_digest(name: str, values: np.ndarray) -> bytes:
    digest = hashlib.sha256(f"{name} {values.dtype} {values.shape}".encode())
    digest.update(values.reshape(-1).view(np.uint8).data)
    return digest.digest()


def for_each_tensor(params: Parameters, work: Callable[[str], T]) -> Iterator[T]:
    """On several threads, with the results in the order of the names."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        yield from threads.map(work, sorted(params.slots))


def _with_progress(items: Iterator[T], total: int) -> Iterator[T]:
    if (console := Console(stderr=True)).is_terminal:
        yield from track(items, "Loading weights", total, console=console)
        return
    for count, item in enumerate(items, 1):
        if count % -(-total // 4) == 0:
            log.info("Loaded %d of %d tensors", count, total)
        yield item


def _some(names: set[str]) -> str:
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more tensors" if rest else first
