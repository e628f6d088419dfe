"""The gateway's timing of tokens."""

import asyncio
from types import SimpleNamespace

from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver, TokenMeter
from sluice.services.gateway.telemetry.counters import SUM
from sluice.services.gateway.telemetry.middleware import RequestTrace
from sluice.services.gateway.telemetry.series import BETWEEN_TOKENS
from sluice.shared.protocol.messages import Delta


def test_tokens_that_arrive_together_are_all_counted():
    """A scheduler that is behind its worker sends several steps in one message."""
    meter = TokenMeter()
    trace = RequestTrace()
    observer = ChoiceObserver(meter, trace, trace.span, 0, 1, lambda _: None, timed=True)
    meter.open(observer, SimpleNamespace(delivered=0))
    for tokens in (2, 1, 3):
        meter.next_output()
        for _ in range(tokens):
            observer.see(Delta("request", 0, [5], [0.0], None, 0))
    totals = asyncio.run(meter.counters.totals())
    buckets = [n for key, n in totals.items() if key[0] == BETWEEN_TOKENS.name and key[1] != SUM]
    assert sum(buckets) == 5
