"""How one choice spent its time: the states that it went through, and when it entered each."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

# When a state began, on the gateway's monotonic clock; the state; and the replica, or "".
Mark = tuple[float, str, str]

# The part of a request's time that each state counts towards.
PARTS = {
    "prepare": "prepare",
    "no_replica": "queue",
    "queued": "queue",
    "preempted": "queue",
    "no_worker": "queue",
    "grammar": "queue",
    "prefix": "queue",
    "paused": "paused",
    "asleep": "paused",
    "fetching": "fetching",
    "handoff": "fetching",
    "prefill": "prefill",
    "decode": "decode",
    "reply": "reply",
}
MAX_MARKS = 36
EXACT_MARKS = 6  # at each end of a timeline whose middle is folded
MAX_FAILOVERS = 16


class ChoiceTimeline:
    """What the record keeps of one choice."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []  # once the choice has ended, the last is "reply"
        self.tokens = self.cached = self.attempts = self.preemptions = 0
        self.failovers: tuple[str, ...] = ()  # why each attempt was given up
        self.first_token = 0.0  # seconds after the request came
        self.ending = ""  # a finish reason, or "error". Empty too if nobody waited for its end
        self.failure = ""  # the error's code

    def fold(self) -> None:
        """Shorten a long timeline, by adding up the time of each state in its middle."""
        middle = self.marks[EXACT_MARKS:-EXACT_MARKS]
        at, folded = middle[0][0], []
        for state, seconds in seconds_by_state([*middle, self.marks[-EXACT_MARKS]]).items():
            folded.append((at, state, ""))
            at += seconds
        self.marks[EXACT_MARKS:-EXACT_MARKS] = folded


def seconds_by_state(marks: Sequence[Mark]) -> defaultdict[str, float]:
    """The time in each state, from the first mark to the last."""
    seconds = defaultdict[str, float](float)
    for mark, following in pairwise(marks):
        seconds[mark[1]] += following[0] - mark[0]
    return seconds
