"""The gateway's child processes that compile new grammars, and the bounded queue before them."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from pathlib import Path

import msgspec

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import GRAMMAR_CPU_SECONDS
from sluice.services.gateway.text.grammar import check as grammar_check
from sluice.services.gateway.text.grammar.check import Verdict
from sluice.shared.grammar.fair_pool import FairPool
from sluice.shared.grammar.sizes import LARGE_GRAMMAR

CHECKERS = 3
MAX_QUEUED_BYTES = 2**26
MAX_QUEUED_BYTES_A_KEY = 2**24
MIN_QUEUED_BYTES = 2**13  # what a small grammar counts for, so that their number is bounded too
GRACE_SECONDS = 1  # for a check that nobody awaits: a new process would take as long to start
# How a checker dies of a grammar, and what that says about the grammar.
FATAL_SIGNALS = {
    -signal.SIGPROF: f"takes more than {GRAMMAR_CPU_SECONDS} seconds to compile",
    -signal.SIGSEGV: "has rules that nest too deeply",
    -signal.SIGBUS: "has rules that nest too deeply",
    -signal.SIGABRT: "needs too much memory to compile",
}

CheckerProcess = subprocess.Popen[bytes]


class GrammarCheck:
    """One grammar's hold on a process, which another thread may kill while the hold lasts."""

    def __init__(self, line: bytes) -> None:
        self._line = line
        self._lock = threading.Lock()
        self._process: CheckerProcess | None = None

    def run_on(self, process: CheckerProcess) -> bytes:
        """Send the grammar to a process. Return its answer, which is empty if it died."""
        assert process.stdin and process.stdout
        self._process, answer = process, b""
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(self._line + b"\n")
            process.stdin.flush()
            answer = process.stdout.readline()
        with self._lock:
            was_killed, self._process = self._process is None, None
        return b"" if was_killed or not answer.endswith(b"\n") else answer

    def kill(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                self._process = None


class CheckerPool:
    """The processes that compile new grammars, shared fairly among API keys."""

    def __init__(self, model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> None:
        arguments = [model_folder, tokenizer_folder, vocab_size]
        self._command = [sys.executable, "-Pm", grammar_check.__name__, *map(str, arguments)]
        self._pool = FairPool(CHECKERS, "grammar", _block_ctrl_c)
        self._idle: deque[CheckerProcess] = deque()
        self._queued: Counter[str] = Counter()  # bytes, by tenant

    async def check(self, line: bytes, tenant: str) -> Verdict:
        """Compile a ReplyStructure, given as JSON. Cancelling drops the work, even once begun."""
        size, check = max(len(line), MIN_QUEUED_BYTES), GrammarCheck(line)
        self._refuse_if_full(tenant, size)
        large = len(line) >= LARGE_GRAMMAR
        job = self._pool.submit(lambda: self._run(check), tenant, len(line), large=large)
        self._queued[tenant] += size
        try:
            return await asyncio.wrap_future(job)
        finally:
            self._queued -= Counter({tenant: size})
            if not job.cancel() and not job.done():
                asyncio.get_running_loop().call_later(GRACE_SECONDS, check.kill)

    def _refuse_if_full(self, tenant: str, size: int) -> None:
        if self._queued[tenant] + size > MAX_QUEUED_BYTES_A_KEY:
            problem = "Too many of this API key's new grammars are waiting to be compiled."
        elif self._queued[tenant] and self._queued.total() + size > MAX_QUEUED_BYTES:
            problem = "Too many new grammars are waiting to be compiled."
        else:
            return
        raise ApiError(problem, status=429, code="grammar_queue_full")

    def _run(self, check: GrammarCheck) -> Verdict:
        process = self._take_process()
        if answer := check.run_on(process):
            self._idle.append(process)
            return msgspec.json.decode(answer, type=Verdict)
        process.communicate()
        if cause := FATAL_SIGNALS.get(process.returncode):
            return Verdict(problem=f"The grammar {cause}.")
        raise RuntimeError(f"The grammar checker exited with status {process.returncode}.")

    def _take_process(self) -> CheckerProcess:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                process.communicate()
            return process
        # It stays in our process group, which is killed when the supervisor ends.
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _block_ctrl_c() -> None:
    """Block SIGINT in this thread. A checker inherits that, and ends with its input instead."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
