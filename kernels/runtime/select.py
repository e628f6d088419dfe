"""Turning --runtime and --device into a runtime. Only the framework that is tried is imported."""

import logging
import re
from importlib import import_module, metadata
from importlib.util import find_spec

from sluice.kernels.runtime.base import Runtime
from sluice.kernels.runtime.builds import BLACKWELL, OLDEST_CAPABILITY, survey_cards
from sluice.shared.errors import SluiceError

log = logging.getLogger(__name__)

PREFERENCE = [("paddle", "cuda"), ("torch", "cuda"), ("paddle", "cpu")]
INSTALL = "docs/install.md gives the commands."
FIRST_CUDA_FOR_BLACKWELL = (12, 8)


def select_runtime(runtime: str = "auto", device: str = "auto") -> Runtime:
    wanted = [
        (name, kind)
        for name, kind in PREFERENCE
        if runtime in (name, "auto") and device in (kind, "auto")
    ]
    if not wanted:
        raise SluiceError("On the CPU Sluice runs on Paddle. Leave out --runtime torch.")
    obstacles = []
    for name, kind in wanted:
        if obstacle := _obstacle(name, kind):
            obstacles.append(obstacle)
            continue
        if kind == "cpu" and obstacles and (advice := survey_cards().advice()):
            log.warning(
                "Running on the CPU, and NOT ON THE GPU: %s. %s", "; ".join(obstacles), advice
            )
        return _open(name, cuda=kind == "cuda")
    advice = survey_cards().advice() if device != "cpu" else ""
    raise SluiceError(f"No runtime can be used: {'; '.join(obstacles)}. {advice or INSTALL}")


def _obstacle(name: str, kind: str) -> str | None:
    if kind == "cpu":
        return None if find_spec("paddle") else "paddlepaddle is not installed"
    if name == "paddle":
        if not _installed("paddlepaddle-gpu"):
            return "paddlepaddle-gpu is not installed"
        if _installed("paddlepaddle"):
            raise SluiceError(f"paddlepaddle and paddlepaddle-gpu overwrite each other. {INSTALL}")
    elif not find_spec("torch"):
        return "PyTorch is not installed"
    adapter = import_module(f"sluice.kernels.runtime.{name}_adapter")
    if not adapter.has_cuda():
        return f"{name} sees no CUDA card"
    _refuse_build_without_code_for_the_card(name, adapter.cuda_version())
    # With a card in sight, falling back to the CPU would hide a broken install.
    for package in ("triton", "cuda-bindings"):
        if not _installed(package):
            raise SluiceError(f"CUDA needs {package}. Install it, or pass --device cpu. {INSTALL}")
    return None


def _refuse_build_without_code_for_the_card(name: str, cuda: str) -> None:
    if tuple(map(int, re.findall(r"\d+", cuda))) < FIRST_CUDA_FOR_BLACKWELL:
        survey = survey_cards()
        if survey.cards and all(card.capability >= BLACKWELL for card in survey.cards):
            raise SluiceError(
                f"This {name} was built for CUDA {cuda}, which cannot run on Blackwell. "
                + survey.advice()
            )


def _open(name: str, cuda: bool) -> Runtime:
    runtime: Runtime
    if name == "paddle":
        from sluice.kernels.runtime.paddle_adapter import PaddleRuntime

        runtime = PaddleRuntime(cuda)
    else:
        from sluice.kernels.runtime.torch_adapter import TorchRuntime

        runtime = TorchRuntime(cuda)
    if cuda and runtime.device.capability < OLDEST_CAPABILITY:
        raise SluiceError(
            f"{runtime.device.description} is too old: the kernels need compute capability 8.0. "
            "Pass --device cpu."
        )
    return runtime


def _installed(distribution: str) -> bool:
    return bool(list(metadata.distributions(name=distribution)))
