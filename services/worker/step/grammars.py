"""Compiles grammars, and makes the masks of slow ones, on threads beside the step loop."""

import logging
import os
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from sluice.kernels.state.rows import PlanError
from sluice.services.worker.step.attachments import answer
from sluice.shared.grammar.fair_pool import FairPool
from sluice.shared.grammar.matcher import GrammarError, compile_grammar, error_of, grammar_tokenizer
from sluice.shared.grammar.sizes import LARGE_GRAMMAR
from sluice.shared.protocol.attachments import Advance, Load, Loaded

log = logging.getLogger(__name__)

COMPILERS = 4
MAX_SLOW_MASK_THREADS = 8
SLOW_MASK_NICENESS = 10


@dataclass(eq=False)
class CompiledGrammar:
    """One compiled copy of a grammar. Its rows share a lexer, so their masks are made in turn."""

    tenant: str
    compiling: Future[float] = field(init=False)
    matcher: LLMatcher = field(init=False)  # once it is compiled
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

    def load(self, order: Load, data: bytes = b"") -> Future[float]:
        """Start compiling a grammar. The future has the CPU time that it took."""
        grammar = self._grammars[order.id] = CompiledGrammar(order.tenant)
        size = len(order.source)

        def work() -> float:
            if self._tokenizer is None:
                raise GrammarError(self._unusable)
            began = time.thread_time()
            grammar.matcher = compile_grammar(self._tokenizer, order.source)
            return time.thread_time() - began

        large = size >= LARGE_GRAMMAR
        grammar.compiling = self._compilers.submit(work, order.tenant, size, large=large)
        return grammar.compiling

    def advance(self, order: Advance) -> Future[Loaded]:
        """Start feeding tokens to a slow grammar's matcher, and making its next mask.

        Among a tenant's rows, the one that has cost least goes first.
        """
        grammar = self._grammars[order.id]
        grammar.next_mask = self._slow_masks.submit(
            lambda: self._next_mask(grammar, order.tokens), grammar.tenant, grammar.mask_time
        )
        return answer(order.incarnation, order.id, grammar.next_mask)

    def unload(self, id: int) -> None:
        if grammar := self._grammars.pop(id, None):
            grammar.is_forgotten = True
            grammar.compiling.cancel()
            if grammar.next_mask:
                grammar.next_mask.cancel()

    def compiled(self, id: int) -> CompiledGrammar:
        grammar = self._grammars.get(id)
        if grammar is None or not grammar.compiling.done() or grammar.compiling.exception():
            raise PlanError(f"grammar {id} has not been compiled")
        return grammar

    def _next_mask(self, grammar: CompiledGrammar, tokens: list[int]) -> bytes:
        assert self._tokenizer is not None
        matcher, began = grammar.matcher, time.monotonic()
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


def _yield_to_the_step_loop() -> None:
    """Lower this thread's priority. Linux keeps a niceness for each thread."""
    os.nice(SLOW_MASK_NICENESS)
