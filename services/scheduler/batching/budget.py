"""How many tokens a step may hold.

A card spends most of a decoding step on reading the weights, so a few more tokens are almost free.
Short prompts therefore ride along over several steps, where one step of their own would stall every
stream. Longer ones come in chunks that still use the card well. Only a burst, in which most
requests wait for their first token, gets the whole budget.
"""

from collections.abc import Iterable
from itertools import accumulate

from sluice.shared.protocol.messages import Capacity

MOST_RIDES = 16  # steps that a backlog may take
CHUNK = 8  # times the free tokens
BURST = 8  # chunks


def step_budget(capacity: Capacity, decodes: int, backlog: Iterable[int]) -> int:
    """The most tokens in the next step. `backlog` has those left of each prompt that could run."""
    free, total = capacity.free_step_tokens, 0
    if not decodes or not free:
        return capacity.max_step_tokens
    for total in accumulate(backlog):
        if total > BURST * CHUNK * free:
            return capacity.max_step_tokens
    if decodes < free and total <= MOST_RIDES * (free - decodes):
        return min(free, capacity.max_step_tokens)
    return min(max(CHUNK * free, 2 * decodes), capacity.max_step_tokens)
