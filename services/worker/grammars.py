"""The compiled grammars that the scheduler has asked for. They compile beside the step loop."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from sluice.kernels.rows import PlanError
from sluice.shared.grammar import GrammarError, compile_grammar, grammar_tokenizer
from sluice.shared.messages import Compile, Compiled

log = logging.getLogger(__name__)

COMPILERS = 4  # so that a small grammar does not queue behind a huge one


class Grammars:
    def __init__(self, model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> None:
        self._tokenizer: LLTokenizer | None = None
        self._unusable = ""
        try:
            self._tokenizer = grammar_tokenizer(model_folder, tokenizer_folder, vocab_size)
        except GrammarError as error:
            self._unusable = str(error)
            log.info("%s", error)
        self._threads = ThreadPoolExecutor(COMPILERS, "grammar")
        self._compiled: dict[int, Future[LLMatcher]] = {}

    def compile(self, order: Compile) -> Future[Compiled]:
        """Returns at once. A grammar that is forgotten before its turn gets no answer."""
        answer: Future[Compiled] = Future()

        def report(done: Future[LLMatcher]) -> None:
            if not done.cancelled():
                error = None if done.exception() is None else str(done.exception())
                answer.set_result(Compiled(order.incarnation, order.grammar, error))

        self._compiled[order.grammar] = self._threads.submit(self._compile, order.text)
        self._compiled[order.grammar].add_done_callback(report)
        return answer

    def forget(self, grammar: int) -> None:
        if future := self._compiled.pop(grammar, None):
            future.cancel()

    def clear(self) -> None:
        for grammar in list(self._compiled):
            self.forget(grammar)

    def matcher(self, grammar: int) -> LLMatcher:
        """A row's own matcher, at the grammar's start. It still shares that copy's lexer."""
        future = self._compiled.get(grammar)
        if future is None or not future.done() or future.exception():
            raise PlanError(f"grammar {grammar} has not been compiled")
        return future.result().deep_copy()

    def _compile(self, text: str) -> LLMatcher:
        if self._tokenizer is None:
            raise GrammarError(self._unusable)
        return compile_grammar(self._tokenizer, text)
