"""The classes that implement the ops. Each is imported on demand, with its own libraries."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import cast

from sluice.kernels.ops import Ops

OP_SETS = {  # for grouped-query attention, and for latent
    "triton": ("triton_ops.op_set:TritonOps", "triton_ops.mla.op_set:TritonLatentOps"),
    "kernels": ("cpu_ops.op_set:CpuOps", "cpu_ops.mla_op_set:CpuLatentOps"),
    "paddle": ("reference.op_set:PaddleOps", "reference.mla:PaddleLatentOps"),
}


def find_op_set(name: str, latent: bool) -> Callable[..., Ops]:
    """Import the class of the op set of this name, for grouped-query or for latent attention."""
    return cast(Callable[..., Ops], resolve_name(f"sluice.kernels.{OP_SETS[name][latent]}"))
