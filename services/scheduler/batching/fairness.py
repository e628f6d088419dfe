"""How API keys share a replica: equal parts of its rows, blocks and prefill, for all who want them.

What one lane does not use goes to the others, so a lone key has the whole replica. Batch API
requests get only what online ones leave.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from sluice.services.scheduler.batching.queue import Lane
from sluice.services.scheduler.request import Request
from sluice.shared.protocol.messages import Capacity

MOST_ROWS_TAKEN = 16  # by preemption in one step, lest they go to requests that lack blocks
GREEDY_STEPS = 2  # a lane floods the replica if its prompts would fill more steps than this
LEAST_PREFILL = 16  # tokens a step, for such a lane


def set_quotas(lanes: list[Lane], rows: int, is_ready: Callable[[Request], bool]) -> None:
    """Divide the rows among the lanes, by max-min fairness."""
    crowded = sum(len(lane.running) + lane.num_waiting for lane in lanes) > rows
    wanted = {lane: _rows_wanted(lane, rows + 1, is_ready) if crowded else 0 for lane in lanes}
    left = rows
    for is_batch in (False, True):
        peers = [lane for lane in lanes if lane.is_batch == is_batch]
        level = _level([wanted[lane] for lane in peers], left)
        for lane in peers:
            lane.quota = min(wanted[lane], level) if crowded else rows
        left -= sum(min(wanted[lane], level) for lane in peers)
        # The odd rows stay where they are. Once free, they go to whoever was served longest ago.
        for lane in sorted(peers, key=lambda lane: len(lane.running) <= level):
            if left and wanted[lane] > level:
                lane.quota, left = level + 1, left - 1
    for lane in lanes:
        lane.is_greedy = wanted[lane] > lane.quota


def _rows_wanted(lane: Lane, most: int, is_ready: Callable[[Request], bool]) -> int:
    more = 1 if lane.lacks_blocks else max(most - len(lane.running), 0)
    return len(lane.running) + sum(1 for _ in islice(filter(is_ready, lane.waiting), more))


def _level(wants: list[int], total: int) -> int:
    """The most that each may have, if those who want less get what they want."""
    left = total
    for index, want in enumerate(sorted(wants)):
        if want > (even := left // (len(wants) - index)):
            return even
        left -= want
    return total


def rows_to_take(lanes: list[Lane], rows: int) -> Iterator[Request]:
    """The requests to preempt, one after another, for lanes that are short of their quota."""
    short = sum(max(lane.quota - len(lane.running), 0) for lane in lanes)
    free = rows - sum(len(lane.running) for lane in lanes)
    for _ in range(min(short, MOST_ROWS_TAKEN) - free):
        over = [lane for lane in lanes if len(lane.running) > lane.quota]
        if not over:
            return
        yield max(over, key=lambda lane: (lane.is_batch, len(lane.running) - lane.quota)).last


def in_turn(lanes: Iterable[Lane]) -> list[Lane]:
    """The order in which lanes get blocks: online ones first, and those that hold the fewest."""
    lanes = list(lanes)
    if len(lanes) > 1:
        lanes.sort(key=lambda lane: (lane.is_batch, lane.num_blocks))
    return lanes


def blocks_to_take(lanes: list[Lane], needy: Lane, needed: int) -> Iterator[Request]:
    """The requests to preempt, one after another, for a lane whose next request needs blocks.

    A lane is never left with less than the needy one is about to have, or it would take them back.
    """
    floor = needy.num_blocks + needed
    held = {lane: lane.num_blocks for lane in lanes if lane.is_batch >= needy.is_batch}
    while givers := [lane for lane in held if lane.running]:
        lane = max(givers, key=lambda lane: (lane.is_batch, held[lane]))
        held[lane] -= (request := lane.last).num_blocks
        if lane.is_batch == needy.is_batch and held[lane] < floor:
            del held[lane]
        else:
            yield request


def prefill_share(budget: int, later: list[int]) -> int:
    """A lane's part of the step's tokens. `later` has what each peer after it could use."""
    return max(_level([budget, *later], budget), min(budget, 1))


def prefill_caps(
    lanes: list[Lane], backlogs: dict[Lane, int], capacity: Capacity
) -> dict[Lane, int]:
    """The most prompt tokens a step for lanes that flood the replica with requests or prompts.

    They may not make the steps long while a lane that does not flood has a request running.
    """
    most = GREEDY_STEPS * capacity.max_step_tokens
    floods = {lane for lane in lanes if lane.is_greedy or backlogs.get(lane, 0) > most}
    if not any(lane.running and not lane.is_batch and lane not in floods for lane in lanes):
        return {}
    cap = max(2 * capacity.free_step_tokens, capacity.max_rows // 2, LEAST_PREFILL)
    return dict.fromkeys(floods, cap)
