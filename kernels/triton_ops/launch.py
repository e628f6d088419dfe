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
    """Threads that compile kernels, and also build their launchers, which Triton would defer."""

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
    """Launches Triton kernels, with programmatic dependent launch if `overlap`."""

    overlap: bool
    _compile_only: bool = False

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        options |= {"OVERLAP": self.overlap, "launch_pdl": self.overlap}
        kernel.run(*args, grid=grid, warmup=self._compile_only, **options)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Open a context in which kernels compile in parallel and do not run.

        An error is raised only by the kernel's first real launch.
        """
        threads = _Compilers(os.cpu_count())
        with threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            self._compile_only = True
            try:
                yield
            finally:
                self._compile_only = False


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait for the kernels before this one to end.

    At least one program must call this, so that a kernel never ends before an earlier one. Before
    it, a program may write nothing, and read only weights, what the host has staged, and what
    earlier steps wrote.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
