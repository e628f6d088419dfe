"""Identifies the checkpoint that a service was started on, wherever its folder lies.

Fine-tunes of one model share their config.json, and a gateway loads no weights. So a gateway and a
worker each hash all the tensors, and compare names where one of them has no weights.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import find_folder, read_weight_map, weights_entry
from sluice.shared.protocol.control import CheckpointId
from sluice.shared.settings import Settings

READ_BYTES, THREADS = 4 * 2**20, 4


def identify_checkpoint(settings: Settings) -> CheckpointId:
    """Return the names of the served checkpoint, and a digest of its tensors."""
    is_folder = Path(settings.model).expanduser().is_dir()
    hub = None if is_folder else f"{settings.model}@{settings.revision or 'main'}"
    folder = find_folder(settings.model, settings.revision)
    digest = None if settings.load_format == "dummy" else checkpoint_digest(folder)
    name = settings.served_model_name and settings.model_name
    return CheckpointId(settings.model, hub, digest, name)


def checkpoint_digest(folder: Path) -> str | None:
    """Hash a folder's tensors, however they are sharded. None if they cannot be read."""
    try:
        tensors = dict(sorted(_locate_tensors(folder).items()))
        with ThreadPoolExecutor(THREADS) as pool:
            hashes = list(pool.map(lambda place: _hash(*place), tensors.values()))
    except (SluiceError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None  # absent, or such as a Git LFS pointer. A worker's own load names the cause
    return hashlib.sha256(json.dumps([*tensors, *hashes]).encode()).hexdigest()


def hash_tensor(
    name: str, dtype: str, shape: tuple[int, ...], pieces: Iterable[bytes | memoryview]
) -> bytes:
    """Hash one tensor. Stored control states and KV keys depend on this never changing."""
    digest = hashlib.sha256(f"{name} {dtype} {shape}".encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _locate_tensors(folder: Path) -> dict[str, tuple[Path, int, int]]:
    """Return each tensor's file, and where its bytes start and end there."""
    entry = folder / weights_entry(folder)
    if entry.suffix != ".json":
        return _read_header(entry)
    weight_map = read_weight_map(entry)
    shards = {file: _read_header(folder / file) for file in set(weight_map.values())}
    return {name: shards[file][name] for name, file in weight_map.items()}


def _read_header(path: Path) -> dict[str, tuple[Path, int, int]]:
    with path.open("rb") as file:
        body = 8 + int.from_bytes(file.read(8), "little")
        if body > path.stat().st_size:
            raise ValueError("not a safetensors file")
        header = json.loads(file.read(body - 8))
    header.pop("__metadata__", None)
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: (path, body + start, body + end) for name, (start, end) in offsets.items()}


def _hash(path: Path, start: int, end: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for place in range(start, end, READ_BYTES):
            digest.update(os.pread(file.fileno(), min(READ_BYTES, end - place), place))
    return digest.hexdigest()
