"""The threads that run kernels. The caller leads, and helpers join in whenever they get a core.

A command's tasks are dealt out as one range a thread. A thread takes from its own range, and then
from the others'. So the leader never waits for a helper to arrive, only for a task that has begun,
and a core that the gateway is using costs no more than its share. An idle thread spins for some
tens of microseconds, which spans the gap between two ops, and then sleeps.
"""

import ctypes
import os
import platform
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any

import numpy as np

from sluice.kernels.cpu_ops.jit.compiler import COMMAND_WORDS, SIGNATURE, Definition, load
from sluice.kernels.cpu_ops.jit.language import Array, Kernel, SizeArgument
from sluice.kernels.cpu_ops.jit.target import Target
from sluice.kernels.cpu_ops.jit.values import INT, LONG, VOID, Number, Value

SPINS = 3000
NAP_MICROSECONDS = 20
SHARED_WORK = 1 << 17  # multiply-adds, or their like. Less is done before a helper could start.
CAN_MOVE, MASK_WORDS = hasattr(os, "sched_setaffinity"), 16
PADDING = 16  # words that keep two counters out of each other's cache lines
# The pool's state. A range is one word: its end in the high half, its next task in the low half.
THREADS, WAKE, COMMAND, LEADERS_CORE = range(4)
DONE, SLEEPERS, RANGES = PADDING, 2 * PADDING, 3 * PADDING

KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def threads_for(cores: int) -> int:
    """Choose the number of kernel threads. From five cores on, one is left to other services."""
    return cores - 1 if cores > 4 else cores


class KernelThreadPool:
    """Runs a kernel's tasks on the caller and its helper threads. One caller at a time."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target = target
        self.threads = threads
        self._state = np.zeros(RANGES + threads * PADDING, np.int64)
        pipe = os.pipe()
        self._state[:COMMAND] = threads, pipe[1]
        self._state_address = self._state.ctypes.data
        self._lead = KernelFunction(load(lead, target).address)
        self._recording: list[bytes] | None = None
        for thread in range(1, threads):
            arguments = [
                KernelFunction(load(assist, target).address),
                self._state,
                os.dup(pipe[0]),
                thread,
            ]
            Thread(target=_help, args=arguments, name="kernels", daemon=True).start()
        for end in pipe:  # the helpers then read the pipe's end, and leave
            weakref.finalize(self, os.close, end)

    def launch(
        self, definition: Definition, tasks: int, work: int, *arguments: float, **constants: Any
    ) -> None:
        """Run a kernel's tasks to their end. Arrays are passed as addresses."""
        kernel = load(definition, self.target, **constants)
        shared = work >= SHARED_WORK and tasks > 1 and self.threads > 1
        command = kernel.command.pack(kernel.address, tasks, shared, *arguments)
        if self._recording is not None:
            self._recording.append(command)
        self._lead(command, 1, self._state_address)

    @contextmanager
    def recording(self) -> Iterator[list[bytes]]:
        """Collect the commands that run within this context, for `replay`."""
        self._recording = []
        try:
            yield self._recording
        finally:
            self._recording = None

    def replay(self, commands: bytes) -> None:
        self._lead(commands, len(commands) // (8 * COMMAND_WORDS), self._state_address)


def _help(entry: Callable[..., None], state: np.ndarray, pipe: int, thread: int) -> None:
    arguments = np.array([state.ctypes.data, pipe])
    entry(arguments.ctypes.data, 0, thread)
    os.close(pipe)


def lead(k: Kernel, count: Value) -> None:
    """The launching thread's loop: run each command's tasks, with the helpers if it is large.

    It takes commands in the place of arguments, and the pool's state in that of a thread.
    """
    commands, state = Array(k, k.builder.function.args[0], "int64"), k.array(k.thread, "int64")
    threads, leader = state[THREADS], k.number(0)
    for index in k.range(0, count):
        command = commands + index * COMMAND_WORDS
        tasks = command[1]
        with k.when(command[2] == 0):
            for task in k.range(0, tasks):
                _run(k, command, task, leader)
        with k.when(command[2] != 0):
            state[COMMAND], state[DONE] = command.address, 0
            if CAN_MOVE:
                state[LEADERS_CORE] = k.call("sched_getcpu", INT)
            for thread in k.range(0, threads):
                start, end = tasks * thread // threads, tasks * (thread + 1) // threads
                _atomic(k, "xchg", state + RANGES + thread * PADDING, end << 32 | start)
            with k.when(_peek(k, state + SLEEPERS) > 0):
                for _ in k.range(0, _atomic(k, "xchg", state + SLEEPERS, 0)):
                    k.call("write", LONG, state[WAKE].to(INT), state, k.number(1))
            _work(k, state, leader)
            _wait(k, state + DONE, tasks)


def assist(k: Kernel, _: Value, address: SizeArgument, pipe: SizeArgument) -> None:
    state, byte = k.array(address, "int64"), k.local(1)
    is_open, spins = k.variable(1), k.variable(SPINS)
    for __ in k.repeat_while(lambda: is_open != 0):
        spins += 1
        _pause(k)
        with k.when(_has_task(_peek(k, state + RANGES + k.thread * PADDING))):
            if CAN_MOVE:
                _leave_core(k, state[LEADERS_CORE])
            _work(k, state, k.thread)
            k.call("sched_yield", INT)  # here it holds no task, so it delays nobody
            spins.set(0)
        with k.when(spins > SPINS):
            _atomic(k, "add", state + SLEEPERS, 1)
            is_open.set(k.call("read", LONG, pipe.to(INT), byte, k.number(1)))
            spins.set(0)


def _work(k: Kernel, state: Array, thread: Value) -> None:
    """Run tasks from this thread's range, and then from the others'.

    The command is read only with a task in hand, as until that is done it cannot change.
    """
    threads, done = state[THREADS], k.variable(0)
    for turn in k.range(0, threads):
        tasks = state + RANGES + (thread + turn) % threads * PADDING
        for _ in k.repeat_while(lambda: _has_task(_peek(k, tasks))):  # noqa: B023
            with k.when(_has_task(taken := _atomic(k, "add", tasks, 1))):
                _run(k, k.array(state[COMMAND], "int64"), taken & 0xFFFFFFFF, thread)
                done += 1
    with k.when(done > 0):
        _atomic(k, "add", state + DONE, done)


def _leave_core(k: Kernel, core: Value) -> None:
    """Move this helper off its leader's core.

    With no core idle, Linux wakes a helper there, and leaves the two to share it.
    """
    with k.when((k.call("sched_getcpu", INT) == core) & (core >= 0) & (core < 64 * MASK_WORDS)):
        mask, own, size = (
            k.local(MASK_WORDS, "int64"),
            k.number(0).to(INT),
            k.number(8 * MASK_WORDS),
        )
        with k.when(k.call("sched_getaffinity", INT, own, size, mask) == 0):
            for _ in range(2):  # without that core, and then with it again
                mask[core // 64] ^= k.number(1) << core % 64
                k.call("sched_setaffinity", INT, own, size, mask)


def _wait(k: Kernel, done: Array, tasks: Value) -> None:
    """Wait for all tasks. The leader spins and then naps, so that a stalled helper gets a core."""
    spins = k.variable(0)
    for _ in k.repeat_while(lambda: _peek(k, done) < tasks):
        spins += 1
        _pause(k)
        with k.when(spins > SPINS):
            k.call("usleep", INT, k.number(NAP_MICROSECONDS).to(INT))


def _run(k: Kernel, command: Array, task: Value, thread: Value) -> None:
    code = k.builder.inttoptr(command[0].code, SIGNATURE.as_pointer())
    k.builder.call(code, [(command + 3).code, task.code, thread.code])


def _has_task(tasks: Value) -> Value:
    return (tasks & 0xFFFFFFFF) < (tasks >> 32)


def _peek(k: Kernel, word: Array) -> Value:
    return Value(k.builder, k.builder.load_atomic(word.code, "acquire", 8, typ=LONG))


def _atomic(k: Kernel, operation: str, word: Array, operand: Number) -> Value:
    """Update a word atomically, and return what it held before."""
    code = k.builder.atomic_rmw(operation, word.code, k.number(operand).code, "acq_rel")
    return Value(k.builder, code)


def _pause(k: Kernel) -> None:
    if platform.machine() == "x86_64":
        k.call("llvm.x86.sse2.pause", VOID)
