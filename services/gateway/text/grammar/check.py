"""The process in which a grammar is first compiled: a line of JSON in, a line of JSON out.

A grammar is a user's program. A long chain of rules overflows llguidance's stack, which kills the
process, and others take minutes or all memory. Here that costs one 400, and a worker only ever
sees grammars that passed.
"""

import contextlib
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from llguidance import LLTokenizer
from msgspec import Struct

from sluice.services.gateway.http.limits import GRAMMAR_CPU_SECONDS, GRAMMAR_MEMORY_BYTES
from sluice.services.gateway.text.grammar.builder import (
    SCHEMA_ERRORS,
    GrammarWriter,
    ReplyStructure,
)
from sluice.shared.grammar.matcher import GrammarError, compile_grammar, grammar_tokenizer

STACK_BYTES = 2**21  # a quarter of what a worker's threads have
MAX_PROBLEM_LENGTH = 1000
MAX_WRITTEN_BYTES = 2**22


class Verdict(Struct):
    """The result of a trial compilation: the grammar, or why it cannot be used."""

    grammar: str = ""
    problem: str = ""


def check(tokenizer: LLTokenizer, line: bytes) -> Verdict:
    try:
        structure = msgspec.json.decode(line, type=ReplyStructure)
        try:
            grammar = _compiled(tokenizer, GrammarWriter(tokenizer).write(structure))
        except SCHEMA_ERRORS:
            if not structure.calls:
                raise
            writer = GrammarWriter(tokenizer, tries_each_function=True)
            grammar = _compiled(tokenizer, writer.write(structure))
    except Exception as error:  # the converter from GBNF raises plain Exceptions
        problem = str(error).encode(errors="replace").decode()[:MAX_PROBLEM_LENGTH]
        return Verdict(problem=f"The grammar cannot be used: {problem}")
    return Verdict(grammar)


def _compiled(tokenizer: LLTokenizer, grammar: str) -> str:
    size = len(grammar.encode())  # which fails if a schema given as text holds a lone surrogate
    if size > MAX_WRITTEN_BYTES:
        raise GrammarError(f"it expands to {size} bytes; the most is {MAX_WRITTEN_BYTES}")
    compile_grammar(tokenizer, grammar)
    return grammar


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # no traceback if the gateway has gone
    model_folder, tokenizer_folder, vocab_size = sys.argv[1:]
    try:
        tokenizer = grammar_tokenizer(Path(model_folder), Path(tokenizer_folder), int(vocab_size))
    except GrammarError as error:
        for _ in sys.stdin.buffer:
            _answer(Verdict(problem=str(error)))
        return
    for kind, limit in ((resource.RLIMIT_DATA, GRAMMAR_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:  # which ends with the gateway
            signal.setitimer(signal.ITIMER_PROF, GRAMMAR_CPU_SECONDS)  # its signal kills
            _answer(small_stack.submit(check, tokenizer, line).result())


def _answer(verdict: Verdict) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(verdict) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
