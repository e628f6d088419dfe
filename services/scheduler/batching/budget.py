"""How many tokens a step may hold.

A card spends most of a decoding step on reading the weights, so a few more tokens are almost free.
Short prompts therefore ride along over several steps, where one step of their own would stall every
stream. A longer backlog gets the whole budget.
"""

from collections.abc import Iterable
from itertools import accumulate

from sluice.shared.protocol.messages import Capacity

MOST_RIDES = 8  # steps that a backlog may take


def step_budget(capacity: Capacity, decodes: int, backlog: Iterable[int]) -> int:
    """The most tokens in the next step. `backlog` has those left of each prompt that could run."""
    room = capacity.free_step_tokens - decodes
    if not decodes or room <= 0 or any(total > MOST_RIDES * room for total in accumulate(backlog)):
        return capacity.max_step_tokens
    return min(capacity.free_step_tokens, capacity.max_step_tokens)
