"""Whether bringing a prefix back is faster than computing it, from what this replica has seen."""

from sluice.shared.protocol.transfers import TransferKind

ROUND_TRIP_SECONDS = 0.003  # of a task through Celery
MIN_PREFILL_TOKENS = 64  # a shorter step's time goes on reading the weights
NEWEST_SHARE = 0.25
FORGIVENESS = 0.98


class Costs:
    """Running averages of the time that a prefilled token and a transferred block take."""

    def __init__(self, always_fetch: bool) -> None:
        self._always_fetch = always_fetch
        self._per_token: float | None = None
        self._per_block: dict[TransferKind, float] = {}

    def see_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_PREFILL_TOKENS:
            self._per_token = _blend(self._per_token, seconds / tokens)

    def see_transfer(self, kind: TransferKind, blocks: int, seconds: float) -> None:
        if blocks:
            self._per_block[kind] = _blend(self._per_block.get(kind), seconds / blocks)

    def pays(self, route: list[TransferKind], blocks: int, tokens_a_block: float) -> bool:
        """True if fetching these blocks looks faster than computing them, or is unmeasured."""
        if self._always_fetch or self._per_token is None:
            return True
        saved = blocks * tokens_a_block * self._per_token - len(route) * ROUND_TRIP_SECONDS
        if saved > blocks * sum(self._per_block.get(kind, 0) for kind in route):
            return True
        if saved > 0:  # or one slow transfer would be the last ever measured
            for kind in self._per_block.keys() & route:
                self._per_block[kind] *= FORGIVENESS
        return False


def _blend(average: float | None, newest: float) -> float:
    return newest if average is None else average + NEWEST_SHARE * (newest - average)
