"""Identifies the checkpoint that a service was started on, wherever its folder lies.

Fine-tunes of one model share their config.json, and a gateway loads no weights. So a gateway and a
worker each hash all the tensors, and compare names where one of them has no weights. A worker
hashes what it loads in the same way, so it need not read again what it serves as it is stored.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from sluice.shared.cgroups import usable_cores
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import find_folder, read_weight_map, weights_entry
from sluice.shared.protocol.control import CheckpointId
from sluice.shared.settings import Settings

READ_BYTES, MAX_THREADS = 4 * 2**20, 16
PIECE_BYTES = 64 * 2**20  # a tensor is hashed in pieces, so that many cores can share a large one
STORED_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}
TensorLabel = tuple[str, str, tuple[int, ...]]  # its name, type and shape
TensorHashes = dict[str, bytes]  # by name: the hashes of a tensor's pieces, end to end


class StoredTensor(NamedTuple):
    """A tensor of a checkpoint, and where its bytes start and end in its file."""

    label: TensorLabel
    path: Path
    start: int
    end: int


def identify_checkpoint(
    settings: Settings, known: Mapping[TensorLabel, bytes] | None = None
) -> CheckpointId:
    """Return the names of the served checkpoint, and a digest of its tensors."""
    is_folder = Path(settings.model).expanduser().is_dir()
    hub = None if is_folder else f"{settings.model}@{settings.revision or 'main'}"
    folder = find_folder(settings.model, settings.revision)
    digest = None if settings.load_format == "dummy" else checkpoint_digest(folder, known)
    name = settings.served_model_name and settings.model_name
    return CheckpointId(settings.model, hub, digest, name)


def checkpoint_digest(folder: Path, known: Mapping[TensorLabel, bytes] | None = None) -> str | None:
    """Hash a folder's tensors, however they are sharded. None if they cannot be read.

    `known` has the hashes of tensors that have been read from this folder already.
    """

    def hash_of(tensor: StoredTensor) -> bytes:
        return (known or {}).get(tensor.label) or b"".join(
            hash_piece(tensor.label, _read(tensor, piece))
            for piece in cut_into_pieces(tensor.end - tensor.start)
        )

    try:
        tensors = locate_tensors(folder)
        with ThreadPoolExecutor(count_threads()) as pool:
            hashes = dict(zip(tensors, pool.map(hash_of, tensors.values()), strict=True))
    except (SluiceError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None  # absent, or such as a Git LFS pointer. A worker's own load names the cause
    return joint_digest(hashes)


def count_threads() -> int:
    """Return how many threads should read, convert or hash tensors at once."""
    return min(usable_cores(), MAX_THREADS)


def joint_digest(hashes: TensorHashes) -> str:
    """Return the digest of a set of tensors: a hash of their own, in the order of their names."""
    return hashlib.sha256(b"".join(hashes[name] for name in sorted(hashes))).hexdigest()


def cut_into_pieces(nbytes: int) -> list[slice]:
    """Return the bytes of each piece of a tensor. An empty tensor has one."""
    starts = range(0, nbytes or 1, PIECE_BYTES)
    return [slice(start, min(start + PIECE_BYTES, nbytes)) for start in starts]


def hash_piece(label: TensorLabel, parts: Iterable[bytes | memoryview]) -> bytes:
    """Hash one piece of a tensor. Stored control states and KV keys depend on this."""
    digest = hashlib.sha256("{} {} {}".format(*label).encode())
    for part in parts:
        digest.update(part)
    return digest.digest()


def locate_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Find each of a folder's tensors, from the files' headers alone."""
    entry = folder / weights_entry(folder)
    if entry.suffix != ".json":
        return _read_header(entry)
    weight_map = read_weight_map(entry)
    shards = {file: _read_header(folder / file) for file in set(weight_map.values())}
    return {name: shards[file][name] for name, file in weight_map.items()}


def _read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        body = 8 + int.from_bytes(file.read(8), "little")
        if body > path.stat().st_size:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(body - 8))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        label = name, STORED_TYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        tensors[name] = StoredTensor(label, path, *(body + at for at in entry["data_offsets"]))
    return tensors


def _read(tensor: StoredTensor, piece: slice) -> Iterator[bytes]:
    with tensor.path.open("rb", buffering=0) as file:
        for at in range(piece.start, piece.stop, READ_BYTES):
            yield os.pread(file.fileno(), min(READ_BYTES, piece.stop - at), tensor.start + at)
