"""Identifies the checkpoint that a service was started on, wherever its folder lies.

Fine-tunes of one model share their config.json, and a gateway loads no weights. So a gateway and a
worker each hash a sample of the tensors, and compare names where one of them has no weights.
"""

import hashlib
import json
import os
import zlib
from pathlib import Path

from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import find_folder, read_weight_map, weights_entry
from sluice.shared.protocol.control import CheckpointId
from sluice.shared.settings import Settings

SAMPLE_BYTES = 32 * 2**20  # in all, shared evenly. A tensor within its share is hashed whole
MAX_TENSORS = 4096  # these two bound the reads, which may go over a network
SLICES = 4  # of a larger tensor


def identify_checkpoint(settings: Settings) -> CheckpointId:
    """Return the names of the served checkpoint, and a digest of a sample of its tensors."""
    is_folder = Path(settings.model).expanduser().is_dir()
    hub = None if is_folder else f"{settings.model}@{settings.revision or 'main'}"
    folder = find_folder(settings.model, settings.revision)
    sample = None if settings.load_format == "dummy" else sample_digest(folder)
    return CheckpointId(settings.model, hub, sample, settings.served_model_name)


def sample_digest(folder: Path) -> str | None:
    """Hash a sample of a folder's tensors, however they are sharded. None if it cannot be read."""
    try:
        tensors = _locate_tensors(folder)
        chosen = sorted(tensors, key=lambda name: (zlib.crc32(name.encode()), name))[:MAX_TENSORS]
        digest = hashlib.sha256()
        for name in sorted(chosen):
            path, start, end = tensors[name]
            digest.update(f"{name} {end - start}".encode())
            digest.update(_read_sample(path, start, end, SAMPLE_BYTES // len(chosen)))
    except (SluiceError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None  # absent, or such as a Git LFS pointer. A worker's own load names the cause
    return digest.hexdigest()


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


def _read_sample(path: Path, start: int, end: int, most: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        if end - start <= most:
            return os.pread(file.fileno(), end - start, start)
        size = most // SLICES
        places = (start + (end - start - size) * n // (SLICES - 1) for n in range(SLICES))
        return b"".join(os.pread(file.fileno(), size, place) for place in places)
