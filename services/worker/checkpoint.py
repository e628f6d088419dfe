"""Reading a folder of safetensors files as arrays over their mapped bytes, with no copy."""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors

from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.shared.errors import SluiceError
from sluice.shared.model_folder import read_json

INDEX = "model.safetensors.index.json"
STORED_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": FP8}


def read_checkpoint(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor by its name. Where there is an index, it alone says which copy counts."""
    if (folder / INDEX).exists():
        return _read_shards(folder)
    if (folder / "model.safetensors").exists():
        return _read_file(folder / "model.safetensors")
    if any(folder.glob("*.safetensors")):
        raise SluiceError(f"{folder} has neither model.safetensors nor {INDEX}.")
    raise SluiceError(
        f"{folder} has no safetensors weights. Sluice never unpickles, so convert .bin or .pt "
        "files to safetensors, or pass --load-format dummy for random weights."
    )


def detached(values: np.ndarray) -> np.ndarray:
    """A copy that the kernel makes. If the file was truncated, that is an error and no SIGBUS."""
    with tempfile.TemporaryFile(buffering=0) as file:
        rest = values.reshape(-1).view(np.uint8).data
        while rest:
            rest = rest[file.write(rest) :]
        file.seek(0)
        return np.frombuffer(file.read(), values.dtype).reshape(values.shape)


def _read_shards(folder: Path) -> dict[str, np.ndarray]:
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise SluiceError(f"{folder / INDEX} has no weight_map from tensors to files.")
    shards = {file: _read_file(folder / file) for file in sorted(set(weight_map.values()))}
    for name, file in weight_map.items():
        if name not in shards[file]:
            raise SluiceError(f"{folder / file} lacks {name}, which {INDEX} places there.")
    return {name: shards[file][name] for name, file in weight_map.items()}


def _read_file(path: Path) -> dict[str, np.ndarray]:
    # The library checks the header against the file. Its own reader would copy every tensor.
    try:
        with safetensors.safe_open(path, "numpy"):
            data = np.memmap(path, np.uint8, "r").view(np.ndarray)
    except FileNotFoundError as error:
        raise SluiceError(f"The checkpoint's file {path} is missing.") from error
    except (safetensors.SafetensorError, OSError) as error:
        if _is_lfs_pointer(path):
            raise SluiceError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.") from error
        raise SluiceError(f"{path} is truncated, damaged or unreadable: {error}") from error
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:body].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in STORED_TYPES:
            raise SluiceError(
                f"{path} stores {name} as {entry['dtype']}. Sluice reads {', '.join(STORED_TYPES)}."
            )
        start, end = entry["data_offsets"]
        dtype = NUMPY_TYPES[STORED_TYPES[entry["dtype"]]]
        tensors[name] = data[body + start : body + end].view(dtype).reshape(entry["shape"])
    return tensors


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(64).startswith(b"version https://git-lfs")
    except OSError:
        return False
