"""The classes that implement the ops. Each is imported on demand, with its own libraries."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import cast

from sluice.kernels.ops import Ops

OP_SETS = {
    "triton": "triton_ops.op_set:TritonOps",
    "kernels": "cpu_ops.op_set:CpuOps",
    "paddle": "reference.op_set:PaddleOps",
}


def find_op_set(name: str) -> Callable[..., Ops]:
    """Import the class of the op set of this name."""
    return cast(Callable[..., Ops], resolve_name(f"sluice.kernels.{OP_SETS[name]}"))
