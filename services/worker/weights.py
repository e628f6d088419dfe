"""Filling a model's parameters from a checkpoint or from a seed, and the digest of what went in."""

import hashlib
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import track

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.services.worker.checkpoint import read_checkpoint
from sluice.services.worker.parameters import SCALE, Parameters
from sluice.services.worker.quantized import as_served, with_uniform_scales
from sluice.shared.errors import SluiceError

log = logging.getLogger(__name__)

T = TypeVar("T")
Source = Callable[[str], np.ndarray]
DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a large matrix repeat each other


def checkpoint_source(folder: Path, params: Parameters) -> Source:
    """Open a checkpoint, and refuse it unless it has exactly the model's tensors."""
    tensors = with_uniform_scales(read_checkpoint(folder), params, folder)
    # Older exports store the rope's frequencies, which the config determines.
    stored = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}
    if missing := params.slots.keys() - stored:
        raise SluiceError(f"The checkpoint in {folder} lacks {_some(missing)}.")
    if stray := stored - params.slots.keys() - params.ignored:
        raise SluiceError(f"The checkpoint in {folder} has {_some(stray)}, unknown to its config.")
    for name, slot in params.slots.items():
        if tensors[name].shape != slot.shape:
            raise SluiceError(
                f"{name} in {folder} has the shape {tensors[name].shape}; "
                f"config.json implies {slot.shape}."
            )
    return tensors.__getitem__


def finite_source(source: Source, dtype: str) -> Source:
    """Refuse the weights of a run that has diverged, from which tokens would be drawn at random."""

    def read(name: str) -> np.ndarray:
        values = source(name)
        if values.dtype == NUMPY_TYPES[FP8]:  # it has no infinity, and one NaN of each sign
            if values.view(np.int8).max() == 0x7F or values.view(np.uint8).max() == 0xFF:
                raise SluiceError(f"The checkpoint's {name} holds NaN.")
            return values
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(
                values, NUMPY_TYPES["float32" if name.endswith(SCALE) else dtype]
            )
        # As integers, NaNs and infinities lie above every other float of their sign. This needs
        # no second array, and is fast for 16-bit types too.
        for kind, limit in (("i", np.inf), ("u", -np.inf)):
            bits = f"{kind}{values.itemsize}"
            if values.view(bits).max() >= np.array(limit, values.dtype).view(bits):
                raise SluiceError(f"The checkpoint's {name} holds NaN or infinity as {dtype}.")
        return values

    return read


def dummy_source(params: Parameters) -> Source:
    def make(name: str) -> np.ndarray:
        shape = params.slots[name].shape
        if "norm" in name:
            return np.ones(shape, np.float32)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        values = 0.02 * rng.standard_normal(min(math.prod(shape), DUMMY_PERIOD), np.float32)
        return np.resize(values.astype(NUMPY_TYPES[params.dtype]), shape)

    return make


def load_weights(params: Parameters, source: Source) -> str:
    """Fill every slot in place, showing progress. Return the digest."""

    def upload(name: str, values: np.ndarray) -> None:
        params.runtime.upload(params.slots[name].tensor, values, params.slots[name].offset)

    kind = "FP8" if params.quantization else params.dtype
    log.info("Loading %.2f GiB of weights as %s", params.nbytes / 2**30, kind)
    return read_weights(params, source, upload, progress=True)


def read_weights(
    params: Parameters,
    source: Source,
    put: Callable[[str, np.ndarray], None],
    progress: bool = False,
) -> str:
    """Hand each tensor to `put` in the serving type. Return a digest of all that content."""

    def read(name: str) -> bytes:
        values = as_served(params, source, name)
        digest = hashlib.sha256(f"{name} {values.dtype} {values.shape}".encode())
        digest.update(values.reshape(-1).view(np.uint8).data)
        put(name, values)
        return digest.digest()

    digests = for_each_tensor(params, read)
    if progress:
        digests = _with_progress(digests, len(params.slots))
    return hashlib.sha256(b"".join(digests)).hexdigest()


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
