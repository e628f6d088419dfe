"""The self-check: a runtime proves itself at its first start on a machine, before it serves.

The verdict is kept in a file that is named after all that it depends on. A check that stops the
worker leaves none, so it runs again. tensor_parallel/collective_check.py tries the collectives.
"""

import contextlib
import gc
import hashlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sluice.kernels import runtime_contract
from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.builds import survey_cards
from sluice.kernels.runtime.device import Device
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.backends.select import select_backend
from sluice.services.worker.self_check_model import INHERITED, check_tiny_model
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

LIBRARIES = ("paddle", "torch", "triton", "cuda", "nvidia", "llvmlite", "numpy")  # names' starts
MODEL_FIX = "Reinstall in a new environment, and check the machine with `sluice doctor`."
READ_SHARED_MEMORY = """
import pkgutil, sys
device = pkgutil.resolve_name(sys.argv[1])()
handle, nbytes = bytes.fromhex(sys.argv[2]), int(sys.argv[3])
theirs, ours = device.attach(handle, nbytes), device.pinned(nbytes)
device.copy(ours.address, theirs.address, nbytes)
device.synchronize()
print(ours.array.tobytes().hex())
"""


class SelfCheckVerdict(msgspec.Struct):
    """What failed a check that has a fallback. With neither, all passed."""

    model_problem: str = ""  # the tiny model passed only with the back end's fallback
    sharing_problem: str = ""


def prove_runtime(settings: Settings, runtime: Runtime, triton: bool) -> Settings:
    """Run the self-check, or recall its verdict. Return the settings to serve with."""
    if not settings.self_check:
        return settings
    backend = select_backend(settings, runtime, triton)
    path = _verdict_path(backend)
    if not (verdict := _read_verdict(path)):
        verdict = _check(backend, triton)
        with contextlib.suppress(OSError):  # it then runs at every start
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(verdict))
    again = f"To check again, delete {path}"
    if verdict.sharing_problem:
        runtime.device.shares_memory = False
        warning = "The self-check could not share memory (%s), so KV stays on the device. %s"
        log.warning(warning, verdict.sharing_problem, again)
    if verdict.model_problem and (fallback := backend.fallback()):
        warning = "The self-check failed (%s), but passed with %s. Serving so, more slowly. %s"
        log.warning(warning, verdict.model_problem, fallback.flag, again)
        return settings.model_copy(update=fallback.settings)
    return settings


def _read_verdict(path: Path) -> SelfCheckVerdict | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=SelfCheckVerdict)
    except (OSError, msgspec.DecodeError):
        return None


def _check(backend: Backend, triton: bool) -> SelfCheckVerdict:
    settings, runtime, began = backend.settings, backend.runtime, time.monotonic()
    log.info("Checking this runtime, as it is new to this machine")
    for check in runtime_contract.CHECKS:
        applies = check.at_start and (runtime.device.kind == "cuda" or not check.cuda_only)
        if applies and (problem := _problem_of(check.run, runtime)):
            raise _failure(runtime, f"{check.name}: {problem}", check.fix)
    verdict = SelfCheckVerdict(_problem_of(check_tiny_model, settings, runtime, triton))
    if problem := verdict.model_problem:
        if not (fallback := backend.fallback()):
            raise _failure(runtime, f"a tiny model: {problem}", MODEL_FIX)
        safer = settings.model_copy(update=fallback.settings)
        if second := _problem_of(check_tiny_model, safer, runtime, triton):
            problem = f"a tiny model: {problem}; and with {fallback.flag}: {second}"
            # A capture that failed can spoil the process for the second try.
            raise _failure(runtime, problem, f"Try {fallback.flag} from the start. {MODEL_FIX}")
    verdict.sharing_problem = _problem_of(_check_sharing, runtime.device)
    if runtime.device.kind == "cuda":
        runtime.device.synchronize()
        gc.collect()  # or its memory could be freed later, in the midst of a capture
        runtime.release_unused()
    log.info("The self-check took %.1f s", time.monotonic() - began)
    return verdict


def _problem_of(check: Callable[..., None], *arguments: Any) -> str:
    """Run a check, and return how it failed, if it did. A refusal of the settings is raised."""
    try:
        check(*arguments)
    except SluiceError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return ""


def _failure(runtime: Runtime, problem: str, fix: str) -> SluiceError:
    builds = survey_cards().advice() if runtime.device.kind == "cuda" else ""
    where = f"{runtime.name} on {runtime.device.description}"
    return SluiceError(f"The self-check of {where} failed at {problem}. {fix} {builds}".rstrip())


def _check_sharing(device: Device) -> None:
    """Have another process map some memory and read it, as the transfer service does a pool."""
    memory, values = device.allocate(1 << 21), np.arange(256, dtype=np.uint8)
    device.copy(memory.address, values.ctypes.data, values.nbytes)
    device.synchronize()
    if not (handle := device.export(memory)):
        raise OSError("the system gives no handle for it")
    kind = f"{type(device).__module__}:{type(device).__name__}"
    command = [sys.executable, "-P", "-c", READ_SHARED_MEMORY, kind, handle.hex(), "256"]
    reply = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if values.tobytes().hex() not in reply.stdout:
        raise OSError(reply.stderr.strip().rpartition("\n")[2] or "it read other bytes")


def _verdict_path(backend: Backend) -> Path:
    """Name a verdict's file after the device, the driver, the libraries, our code and the flags."""
    runtime, device = backend.runtime, backend.runtime.device
    facts = [runtime.name, backend.op_set, backend.describe_device(), device.description]
    facts += [sys.version, str(device.driver_version), os.uname().release]
    facts += [str(getattr(backend.settings, field)) for field in INHERITED]
    installed = (found.name for folder in sys.path for found in Path(folder).glob("*.dist-info"))
    facts += sorted(name for name in installed if name.startswith(LIBRARIES))
    digest = hashlib.sha256(repr(facts).encode())
    for package in (Path(runtime_contract.__file__).parent, Path(__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "sluice", "self-check", digest.hexdigest()[:32])
