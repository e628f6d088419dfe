"""Reading a folder of safetensors files as arrays over their mapped bytes, with no copy."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.weights.raw import MappedFile, RawTensor
from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import STORED_TYPES
from sluice.shared.model.folder import INDEX, SINGLE_FILE, read_weight_map, weights_entry

COMPARED_BYTES = 1 << 20
INTEGERS = {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}  # in 4-bit weights


def read_checkpoint(
    folder: Path, wanted: Callable[[str], bool] = lambda name: True, integers: bool = False
) -> dict[str, np.ndarray]:
    """Return the wanted tensors by name, from the files that transformers would load."""
    entry = folder / weights_entry(folder)
    if entry.suffix == ".json":
        return _read_shards(folder, entry, wanted, integers)
    if entry.exists() or entry != folder / SINGLE_FILE:
        return read_safetensors(entry, wanted, integers)
    if any(folder.glob("*.safetensors")):
        raise SluiceError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}.")
    raise SluiceError(
        f"{folder} has no safetensors weights. Sluice never unpickles, so convert .bin or .pt "
        "files to safetensors, or pass --load-format dummy for random weights."
    )


def safe_copy(values: np.ndarray) -> np.ndarray:
    """Copy a mapped array through the OS, so that a truncated file is an error and no SIGBUS."""
    return RawTensor.of(values).to_array()


def same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two arrays in chunks, which takes no memory and ends at the first difference."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    ours, theirs = (values.reshape(-1).view(np.uint8) for values in (first, second))
    chunks = (slice(at, at + COMPARED_BYTES) for at in range(0, ours.size, COMPARED_BYTES))
    return all(np.array_equal(ours[chunk], theirs[chunk]) for chunk in chunks)


def _read_shards(
    folder: Path, index: Path, wanted: Callable[[str], bool], integers: bool
) -> dict[str, np.ndarray]:
    """Read every tensor in the files that an index lists, as transformers does.

    Of two copies transformers takes the later, so it is an error if the index means another.
    """
    weight_map = read_weight_map(index)
    shards = {
        file: read_safetensors(folder / file, wanted, integers)
        for file in sorted(set(weight_map.values()))
    }
    last = {name: file for file, tensors in shards.items() for name in tensors}
    for name, file in last.items():
        listed, values = weight_map.get(name, file), shards[file][name]
        if listed == file or name not in shards[listed]:
            continue
        if not same_bytes(safe_copy(shards[listed][name]), safe_copy(values)):
            raise SluiceError(
                f"{index} places {name} in {listed}, but {file} has another copy, which "
                "transformers would load. Save the model again, to an empty folder."
            )
    return {name: shards[file][name] for name, file in last.items()}


def read_safetensors(
    path: Path, wanted: Callable[[str], bool] = lambda name: True, integers: bool = False
) -> dict[str, np.ndarray]:
    # The library checks the header against the file. Its own reader would copy every tensor.
    try:
        with safetensors.safe_open(path, "numpy"):
            data = MappedFile.as_array(path)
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
        if not wanted(name):
            continue
        is_packed = integers and entry["dtype"] in INTEGERS
        if entry["dtype"] not in STORED_TYPES and not is_packed:
            raise SluiceError(
                f"{path} stores {name} as {entry['dtype']}. Sluice reads {', '.join(STORED_TYPES)}."
            )
        start, end = entry["data_offsets"]
        dtype = INTEGERS[entry["dtype"]] if is_packed else NUMPY_TYPES[STORED_TYPES[entry["dtype"]]]
        tensors[name] = data[body + start : body + end].view(dtype).reshape(entry["shape"])
    return tensors


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(64).startswith(b"version https://git-lfs")
    except OSError:
        return False
