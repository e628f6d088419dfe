"""Compiles grammars, and makes the masks of slow ones, on threads beside the step loop."""

import logging
import os
import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from sluice.kernels.state.rows import PlanError
from sluice.shared.grammar.fair_pool import FairPool
from sluice.shared.grammar.matcher import GrammarError, compile_grammar, error_of, grammar_tokenizer
from sluice.shared.grammar.sizes import LARGE_GRAMMAR
from sluice.shared.protocol.messages import Advance, Compile, Compiled

log = logging.getLogger(__name__)

COMPILERS = 4
MAX_SLOW_MASK_THREADS = 8
SLOW_MASK_NICENESS = 10


@dataclass(eq=False)
class CompiledGrammar:
    """One compiled copy of a grammar. Its rows share a lexer, so their masks are made in turn."""

    tenant: str
    matcher: Future[LLMatcher] = field(init=False)
    cpu_time: float = 0.0  # of its compilation
    is_forgotten: bool = False
    # While steps make its masks.
    debt: float = 0.0  # CPU seconds by which they have lately held steps up
    is_slow: bool = False  # no step makes its masks any more
    # Once it is advanced, for one row. Its matcher then follows that row's output.
    next_mask: Future[bytes] | None = None
    mask_time: float = 0.0


class GrammarCompiler:
    """Holds the grammars that the scheduler has asked for, by their ids."""

    def __init__(self, model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._unusable = ""
        try:
            self._tokenizer = grammar_tokenizer(model_folder, tokenizer_folder, vocab_size)
        except GrammarError as error:
            self._unusable = str(error)
            log.info("%s", error)
        self._compilers = FairPool(COMPILERS, "grammar")
        threads = min(max((os.cpu_count() or 1) // 2, 2), MAX_SLOW_MASK_THREADS)
        self._slow_masks = FairPool(threads, "slow-mask", _yield_to_the_step_loop)
        self._grammars: dict[int, CompiledGrammar] = {}

    def compile(self, order: Compile) -> Future[Compiled]:
        """Start compiling a grammar. One that is forgotten before its turn gets no answer."""
        grammar = self._grammars[order.grammar] = CompiledGrammar(order.tenant)
        size = len(order.text)

        def work() -> LLMatcher:
            if self._tokenizer is None:
                raise GrammarError(self._unusable)
            began = time.thread_time()
            matcher = compile_grammar(self._tokenizer, order.text)
            grammar.cpu_time = time.thread_time() - began
            return matcher

        large = size >= LARGE_GRAMMAR
        grammar.matcher = self._compilers.submit(work, order.tenant, size, large=large)
        return _answer(order, grammar, grammar.matcher)

    def advance(self, order: Advance) -> Future[Compiled]:
        """Start feeding tokens to a slow grammar's matcher, and making its next mask.

        Among a tenant's rows, the one that has cost least goes first.
        """
        grammar = self._grammars[order.grammar]
        grammar.next_mask = self._slow_masks.submit(
            lambda: self._next_mask(grammar, order.tokens), grammar.tenant, grammar.mask_time
        )
        return _answer(order, grammar, grammar.next_mask)

    def forget(self, id: int) -> None:
        if grammar := self._grammars.pop(id, None):
            grammar.is_forgotten = True
            grammar.matcher.cancel()
            if grammar.next_mask:
                grammar.next_mask.cancel()

    def clear(self) -> None:
        for id in list(self._grammars):
            self.forget(id)

    def compiled(self, id: int) -> CompiledGrammar:
        grammar = self._grammars.get(id)
        if grammar is None or not grammar.matcher.done() or grammar.matcher.exception():
            raise PlanError(f"grammar {id} has not been compiled")
        return grammar

    def _next_mask(self, grammar: CompiledGrammar, tokens: list[int]) -> bytes:
        assert self._tokenizer is not None
        matcher, began = grammar.matcher.result(), time.monotonic()
        # A token can take as long as a mask, and llguidance drops the GIL only for two or more.
        thread, stopped = LLExecutor(1), LLMatcher(self._tokenizer, "", log_level=0)
        for token in tokens:
            if grammar.is_forgotten or matcher.is_stopped():
                break
            thread.consume_token_par([(matcher, token), (stopped, token)])
        mask = matcher.compute_bitmask()
        grammar.mask_time += time.monotonic() - began
        if matcher.is_error():
            raise GrammarError(error_of(matcher))
        return mask


def _answer(
    order: Compile | Advance, grammar: CompiledGrammar, future: Future[Any]
) -> Future[Compiled]:
    """Return a future of the reply to the scheduler, which is set once `future` is done."""
    answer: Future[Compiled] = Future()
    # A future keeps its callbacks, and a cycle through this one would keep the grammar.
    incarnation, id, weak = order.incarnation, order.grammar, weakref.ref(grammar)

    def report(done: Future[Any]) -> None:
        if not done.cancelled():
            error = None if done.exception() is None else str(done.exception())
            cpu_time = held.cpu_time if (held := weak()) else 0.0
            answer.set_result(Compiled(incarnation, id, error, cpu_time))

    future.add_done_callback(report)
    return answer


def _yield_to_the_step_loop() -> None:
    """Lower this thread's priority. Linux keeps a niceness for each thread."""
    os.nice(SLOW_MASK_NICENESS)
