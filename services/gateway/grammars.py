"""Checked grammars for requests: compiled once, in a process apart, and remembered."""

import asyncio
import hashlib
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from sluice.services.gateway import grammar_check
from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.grammar_check import Verdict
from sluice.services.gateway.grammar_text import Shape
from sluice.services.gateway.limits import GRAMMAR_CPU_SECONDS, MAX_GRAMMAR_BYTES
from sluice.services.gateway.options import Options, StructuredOutputs

CHECKERS = 2  # so that one slow grammar holds up no other
REMEMBERED = 256
KINDS = ("json", "regex", "choice", "grammar")
# How a checker dies of a grammar, and what that says about the grammar.
FATAL_SIGNALS = {
    -signal.SIGPROF: f"takes more than {GRAMMAR_CPU_SECONDS} seconds to compile",
    -signal.SIGSEGV: "has rules that nest too deeply",
    -signal.SIGBUS: "has rules that nest too deeply",
    -signal.SIGABRT: "needs too much memory to compile",
}


class Grammars:
    def __init__(self, model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> None:
        arguments = [model_folder, tokenizer_folder, vocab_size]
        self._command = [sys.executable, "-Pm", grammar_check.__name__, *map(str, arguments)]
        # Each of these threads starts a checker when it first needs one, and waits for it.
        self._threads = ThreadPoolExecutor(CHECKERS, "grammar", _block_ctrl_c)
        self._own = threading.local()
        self._verdicts: OrderedDict[bytes, asyncio.Future[Verdict]] = OrderedDict()

    async def for_options(self, options: Options) -> str | None:
        field, answer = answer_constraint(options)
        return await self.for_shape(Shape(answer), field) if answer else None

    async def for_shape(self, shape: Shape, field: str) -> str:
        line = msgspec.json.encode(shape)
        if len(line) > MAX_GRAMMAR_BYTES:
            problem = f"The grammar has {len(line)} bytes; the most is {MAX_GRAMMAR_BYTES}."
            raise ApiError(problem, field, code="invalid_grammar")
        key = hashlib.sha256(line).digest()
        if key not in self._verdicts:
            loop = asyncio.get_running_loop()
            self._verdicts[key] = loop.run_in_executor(self._threads, self._check, line)
            if len(self._verdicts) > REMEMBERED:
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        try:
            verdict = await asyncio.shield(self._verdicts[key])  # other requests may wait for it
        except Exception:  # no fault of the grammar's
            self._verdicts.pop(key, None)
            raise
        if verdict.problem:
            raise ApiError(verdict.problem, field, code="invalid_grammar")
        return verdict.grammar

    def _check(self, line: bytes) -> Verdict:
        checker: subprocess.Popen[bytes] | None = getattr(self._own, "checker", None)
        if checker is None or checker.poll() is not None:
            pipe = subprocess.PIPE
            # It stays in our process group, which is killed when the supervisor ends.
            checker = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
            self._own.checker = checker
        assert checker.stdin and checker.stdout
        checker.stdin.write(line + b"\n")
        checker.stdin.flush()
        if answer := checker.stdout.readline():
            return msgspec.json.decode(answer, type=Verdict)
        if cause := FATAL_SIGNALS.get(checker.wait()):
            return Verdict(problem=f"The grammar {cause}.")
        raise RuntimeError(f"The grammar checker exited with status {checker.returncode}.")


def _block_ctrl_c() -> None:
    """A checker inherits this from the thread that starts it, and ends with its input instead."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def answer_constraint(options: Options) -> tuple[str, StructuredOutputs | None]:
    """The field that constrains the answer, and its constraint, if there is one."""
    found = []
    for field, given in options.constraints().items():
        if given is None:
            continue
        for name in ("structural_tag", "disable_additional_properties"):
            if getattr(given, name):
                problem = f"{field}.{name} is not supported."
                raise ApiError(problem, field, code="unsupported_parameter")
        kinds = sum(getattr(given, kind) is not None for kind in KINDS) + bool(given.json_object)
        found += [(field, given)] * kinds
        if not kinds and given != StructuredOutputs():
            raise ApiError(f"{field} needs one of {', '.join(KINDS)} and json_object.", field)
    if len(found) > 1:
        fields = " and ".join(dict(found))
        raise ApiError(f"Only one constraint can apply, but {fields} give more.", found[0][0])
    return found[0] if found else ("", None)
