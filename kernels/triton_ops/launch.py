"""Launching kernels so that each starts while the one before it is still running.

On Hopper a kernel may be launched early and then wait on the device for its inputs (programmatic
dependent launch). That hides the gap between launches, which is most of a small model's step.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class _Compilers(ThreadPoolExecutor):
    """They also build each kernel's launcher, which Triton leaves to its first launch."""

    def submit(
        self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        def build() -> Any:
            kernel = compile_kernel(*args, **kwargs)
            with suppress(Exception):  # the launch will say why
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build)


@dataclass
class Launcher:
    overlap: bool
    _compile_only: bool = False

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options |= {"OVERLAP": self.overlap, "launch_pdl": self.overlap}
        kernel.run(*args, grid=grid, warmup=self._compile_only, **options)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Within this, kernels are compiled side by side and not run. Errors wait for a launch."""
        threads = _Compilers(os.cpu_count())
        with threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            self._compile_only = True
            try:
                yield
            finally:
                self._compile_only = False


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program must call this, so that a kernel never ends before an earlier one.

    Before it, a program may write nothing, and read only weights and what the host has staged.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
