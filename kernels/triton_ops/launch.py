"""Launching kernels so that each starts while the one before it is still running.

On Hopper a kernel may be launched early and then wait on the device for its inputs (programmatic
dependent launch). That hides the gap between launches, which is most of a small model's step.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Launcher:
    overlap: bool

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        kernel[grid](*args, OVERLAP=self.overlap, launch_pdl=self.overlap, **options)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program must call this, so that a kernel never ends before an earlier one.

    Before it, a program may write nothing, and read only weights and what the host has staged.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
