"""Finds the tower's ops for a runtime, without importing the other framework."""

from pkgutil import resolve_name

from sluice.kernels.runtime.base import DType, Runtime
from sluice.kernels.vision.ops import TowerOps

FORMS = {"paddle": "paddle_ops:PaddleTowerOps", "torch": "torch_ops:TorchTowerOps"}


def tower_ops(runtime: Runtime, dtype: DType) -> TowerOps:
    return resolve_name(f"sluice.kernels.vision.{FORMS[runtime.name]}")(runtime, dtype)
