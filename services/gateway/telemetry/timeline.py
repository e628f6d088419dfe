"""How one choice spent its time: the states that it went through, and when it entered each."""

from collections import defaultdict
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
    "loading": "queue",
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

    marks: list[Mark]  # once the choice has ended, the last is "reply"
    tokens = cached = attempts = preemptions = 0
    failovers: tuple[str, ...] = ()  # why each attempt was given up
    first_token = 0.0  # seconds after the request came
    ending = ""  # a finish reason, or "error". Empty too if nobody waited for its end
    failure = ""  # the error's code

    def fold(self) -> None:
        """Shorten a long timeline, by adding up the time of each state in its middle."""
        middle = self.marks[EXACT_MARKS : 1 - EXACT_MARKS]  # with the mark at which it ends
        totals, at, folded = defaultdict[str, float](float), middle[0][0], []
        for (start, state, _), (end, _, _) in pairwise(middle):
            totals[state] += end - start
        for state, seconds in totals.items():
            folded.append((at, state, ""))
            at += seconds
        self.marks[EXACT_MARKS:-EXACT_MARKS] = folded
