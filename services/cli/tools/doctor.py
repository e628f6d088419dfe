"""`sluice doctor`: check the packages, Redis, the device and the runtime, and give each fix."""

import contextlib
import platform
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import redis
from rich.console import Console
from rich.text import Text

from sluice.services.cli.serve.children import Children
from sluice.services.cli.serve.private_redis import (
    HOW_TO_INSTALL,
    find_redis,
    socket_path,
    start_redis,
)
from sluice.shared.bus.connection import connect, without_password
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

PACKAGES = ["sluice-llm", "paddlepaddle", "paddlepaddle-gpu", "torch", "triton", "cuda-bindings"]
OLDEST_REDIS = (6, 2)
STYLES = {"ok": "green", "note": "dim", "FAIL": "bold red"}


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    verdict: str  # a key of STYLES
    subject: str
    detail: str = ""
    fix: str = ""


def run_doctor(settings: Settings) -> None:
    console = Console(soft_wrap=True)
    failures = 0
    # Each line is printed as it is found, so a check that crashes the process can be told.
    for finding in chain(_packages(), _redis(settings.redis_url), _runtime(settings)):
        verdict = (f"{finding.verdict:<5}", STYLES[finding.verdict])
        console.print(Text.assemble(verdict, f"{finding.subject:<17} {finding.detail}".rstrip()))
        if finding.fix:
            console.print(Text(f"     Fix: {finding.fix}"))
        failures += finding.verdict == "FAIL"
    if failures:
        raise SluiceError(f"{failures} of the checks failed.")
    console.print("Every check passed.")


def _packages() -> Iterator[Finding]:
    yield Finding("ok", "Python", f"{platform.python_version()} on {platform.platform()}")
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
        verdict = "ok" if package in versions else "note"
        yield Finding(verdict, package, versions.get(package, "not installed"))
    if {"paddlepaddle", "paddlepaddle-gpu"} <= versions.keys():
        yield Finding(
            "FAIL",
            "Paddle",
            "paddlepaddle and paddlepaddle-gpu overwrite each other's files.",
            "Run `pip uninstall paddlepaddle paddlepaddle-gpu`, then install one of them as "
            "docs/install.md describes.",
        )


def _redis(url: str | None) -> Iterator[Finding]:
    try:
        if url:
            info, where = _redis_info(url), without_password(url)
        else:
            where = find_redis()
            with (
                tempfile.TemporaryDirectory() as folder,
                socket_path(Path(folder)) as path,
                Children() as children,
            ):
                info = _redis_info(start_redis(children, where, Path(folder), path))
    except SluiceError as error:
        fix = "Start that Redis, or correct --redis-url." if url else HOW_TO_INSTALL
        yield Finding("FAIL", "Redis", str(error).removesuffix(fix).strip(), fix)
        return
    version = info["version"]
    if tuple(map(int, version.split(".")[:2])) < OLDEST_REDIS:
        yield Finding("FAIL", "Redis", f"{version} ({where}) is too old.", HOW_TO_INSTALL)
    else:
        yield Finding("ok", "Redis", f"{version} ({where})")
    if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
        detail = "When it is full it evicts keys, and a message that is lost so fails its request."
        yield Finding("note", "Redis", detail, "Set its maxmemory-policy to noeviction.")


def _redis_info(url: str) -> dict[str, Any]:
    """A Redis's version, and its memory settings if its user may read them."""
    with connect(url) as client:
        try:
            info: Any = client.info()
        except redis.ResponseError:
            return {"version": _greeting(client)[b"version"].decode()}
        return info | {"version": str(info["redis_version"])}


def _greeting(client: Any) -> dict[bytes, Any]:
    reply = client.execute_command("HELLO")  # which no user can be denied
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))


def _runtime(settings: Settings) -> Iterator[Finding]:
    try:
        from sluice.kernels.runtime.select import select_runtime
        from sluice.kernels.runtime_contract import CHECKS

        runtime = select_runtime(settings.runtime, settings.device)
        free, total = runtime.device.memory()
    except SluiceError as error:
        yield Finding("FAIL", "runtime", "None can be used.", str(error))
        return
    except Exception as error:  # a broken install can raise anything on import
        fix = "Install it again in a new environment, as docs/install.md describes."
        yield Finding("FAIL", "runtime", _describe(error), fix)
        return
    on_cuda = runtime.device.kind == "cuda"
    memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    yield Finding("ok", "runtime", f"{runtime.name} on {runtime.device.kind}")
    yield Finding("ok", "device", f"{runtime.device.description}, {memory}")
    if settings.device == "auto" and not on_cuda and shutil.which("nvidia-smi"):
        detail = "NVIDIA's driver is installed, but unused. `--device cuda` shows why."
        yield Finding("note", "device", detail)
    for check in CHECKS:
        if check.cuda_only and not on_cuda:
            yield Finding("note", "contract", f"{check.name}: skipped without CUDA")
            continue
        try:
            check.run(runtime)
        except Exception as error:
            yield Finding("FAIL", "contract", f"{check.name}: {_describe(error)}", check.fix)
        else:
            yield Finding("ok", "contract", check.name)
    if not on_cuda and settings.cpu_ops == "kernels":
        yield _cpu_kernels(runtime.device.processors)


def _cpu_kernels(cores: int) -> Finding:
    try:
        from sluice.kernels.cpu_ops.probe import probe

        return Finding("ok", "CPU kernels", probe(cores))
    except Exception as error:
        fix = "Run `pip install --upgrade llvmlite`, or serve with --cpu-ops paddle."
        return Finding("FAIL", "CPU kernels", _describe(error), fix)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
