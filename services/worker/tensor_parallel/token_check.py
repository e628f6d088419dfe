"""Checks that all ranks sampled the same tokens, before rank 0 reports a step."""

from typing import Self

from msgspec import Struct

from sluice.shared.protocol.messages import Fault, Result


class SampledTokens(Struct, array_like=True):
    """One rank's tokens of a step, each with its row's serial."""

    tokens: list[tuple[int, int]]
    errors: dict[int, str]  # by serial

    @classmethod
    def of(cls, result: Result) -> Self:
        errors = {result.serials[index]: error for index, error in result.errors.items()}
        return cls(list(zip(result.serials, result.tokens, strict=True)), errors)


class TokenCheck:
    """Compares the ranks' tokens.

    A grammar may reach its limits on one rank first: its row then fails, and is left out.
    """

    def __init__(self) -> None:
        self._incarnation = ""
        self._failed: dict[int, str] = {}

    def check(self, result: Result, others: list[SampledTokens]) -> Result | Fault:
        """Return the result with every rank's grammar errors, or a Fault if tokens differ."""
        if result.incarnation != self._incarnation:
            self._incarnation, self._failed = result.incarnation, {}
        own, failed = SampledTokens.of(result), self._failed
        for sampled in (own, *others):
            failed |= sampled.errors
        if failed:
            result.errors = {n: failed[s] for n, s in enumerate(result.serials) if s in failed}
        for rank, sampled in enumerate(others, 1):
            if sampled.tokens != own.tokens and self._of_live_rows(sampled) != self._of_live_rows(
                own
            ):
                return Fault(f"ranks 0 and {rank} drew different tokens in step {result.step}")
        return result

    def _of_live_rows(self, sampled: SampledTokens) -> list[tuple[int, int]]:
        return [(serial, token) for serial, token in sampled.tokens if serial not in self._failed]
