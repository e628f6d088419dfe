"""A row's allowed tokens, bad words and thinking budget, as a mask like a grammar's.

The mask depends on the output alone, so a row that is admitted again goes on as it would have.
"""

import numpy as np

from sluice.shared.protocol.messages import ThinkingBudget, TokenRules


class RowRules:
    """Follows one row's output, and gives the mask of the tokens that may come next."""

    def __init__(self, rules: TokenRules, vocab_size: int, output: list[int]) -> None:
        self._only_thinking = not (rules.allowed or rules.banned)
        permitted = np.full(vocab_size, not rules.allowed)
        permitted[list(rules.allowed)] = True
        permitted[[word[0] for word in rules.banned if len(word) == 1]] = False
        self._mask = np.packbits(permitted, bitorder="little")
        self._mask.resize(4 * -(-vocab_size // 32), refcheck=False)
        self._words_after: dict[int, list[tuple[int, ...]]] = {}  # by their last token but one
        for word in rules.banned:
            if len(word) > 1:
                self._words_after.setdefault(word[-2], []).append(word)
        self._budget = budget = rules.thinking  # None once the reasoning is over
        # The output's length when the budget is spent. None until the reasoning opens.
        self._spent_at = budget.tokens if budget and not budget.start else None
        self._output: list[int] = []
        for token in output:
            self.add(token)

    @property
    def is_over(self) -> bool:
        """Whether every token is allowed from now on."""
        return self._only_thinking and self._budget is None

    def add(self, token: int) -> None:
        self._output.append(token)
        if (budget := self._budget) is None:
            return
        if self._spent_at is not None:
            if self._ends_with(budget.end):
                self._budget = None
        elif self._ends_with(budget.start):
            self._spent_at = len(self._output) + budget.tokens
        elif len(self._output) >= budget.opens_within:
            self._budget = None

    def mask(self, grammar_mask: bytes) -> np.ndarray:
        """Return a bit for each token that the rules and the row's grammar, if any, allow.

        The reasoning's end prevails over the other rules. It waits while the grammar forbids it,
        as in the middle of a character.
        """
        by_grammar = np.frombuffer(grammar_mask, np.uint8)[: len(self._mask)]
        if self._budget and self._spent_at is not None and len(self._output) >= self._spent_at:
            byte, bit = divmod(self._next_of_end(self._budget), 8)
            if not grammar_mask or by_grammar[byte] >> bit & 1:
                forced = np.zeros_like(self._mask)
                forced[byte] = 1 << bit
                return forced
        mask = self._mask & by_grammar if grammar_mask else self._mask.copy()
        for word in self._words_after.get(self._output[-1], ()) if self._output else ():
            if self._ends_with(word[:-1]):
                mask[word[-1] // 8] &= 0xFF ^ (1 << word[-1] % 8)
        return mask

    def mask_after(self, drafts: list[int], grammar_mask: bytes) -> np.ndarray:
        """Return the mask that would follow if these tokens came next."""
        length, before = len(self._output), (self._budget, self._spent_at)
        for token in drafts:
            self.add(token)
        mask = self.mask(grammar_mask)
        del self._output[length:]
        self._budget, self._spent_at = before
        return mask

    def _next_of_end(self, budget: ThinkingBudget) -> int:
        """The end marker's next token, after as much of it as the output already ends with."""
        written = (n for n in range(len(budget.end) - 1, 0, -1) if self._ends_with(budget.end[:n]))
        return budget.end[next(written, 0)]

    def _ends_with(self, tokens: tuple[int, ...]) -> bool:
        return tuple(self._output[-len(tokens) :]) == tokens
