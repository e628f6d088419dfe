"""A request's entry as an admin reads it, with its time in parts and as a timeline."""

from collections.abc import Mapping
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from sluice.services.gateway.record.entries import RequestEntry
from sluice.services.gateway.telemetry.timeline import PARTS

DIGITS = 6
NOTABLE_SECONDS = 0.0005  # a shorter wait between two states counts towards the second


class Stretch(Struct):
    """A time that a request spent in one state. `start` counts from the request's own."""

    state: str
    part: str
    start: float
    seconds: float
    replica: str | None


class RequestReport(Struct, kw_only=True):
    """One request. Its `parts` add up to its `seconds`, and so does its `timeline`."""

    id: str | None
    request_id: str | None
    trace_id: str | None
    route: str
    batch: bool
    key: str | None
    key_id: str | None
    adapters: list[str]
    started_at: float
    seconds: float
    state: str | None  # while it runs
    ending: str | None
    status: int | None
    error: str | None
    choices: int
    prompt_tokens: int
    image_tokens: int
    cached_tokens: int
    completion_tokens: int
    first_token_seconds: float | None
    preemptions: int
    attempts: int
    failovers: list[str]
    parts: dict[str, float]
    timeline: list[Stretch]


def report_of(entry: RequestEntry, key_names: Mapping[str, str]) -> RequestReport:
    if entry.ending and not entry.completion_tokens:  # a vector, or scores, arrive as a token does
        marks = [mark for mark in entry.marks if mark[1] != "decode"]
        entry = replace(entry, first_token=0.0, marks=marks)
    timeline, parts = _timeline(entry), dict.fromkeys(PARTS.values(), 0.0)
    for stretch in timeline:
        parts[stretch.part] = round(parts[stretch.part] + stretch.seconds, DIGITS)
    return RequestReport(
        id=entry.id or None,
        request_id=next(iter(entry.names), None),
        trace_id=entry.trace_id or None,
        route=entry.route,
        batch=entry.is_batch,
        key=key_names.get(entry.key_id, entry.key_id or None),
        key_id=entry.key_id or None,
        adapters=list(entry.adapters),
        started_at=entry.started_at,
        seconds=round(entry.seconds, DIGITS),
        state=None if entry.ending else timeline[-1].state,
        ending=entry.ending or None,
        status=entry.status if entry.ending else None,
        error=entry.error or None,
        choices=entry.choices,
        prompt_tokens=entry.prompt_tokens,
        image_tokens=entry.image_tokens,
        cached_tokens=entry.cached_tokens,
        completion_tokens=entry.completion_tokens,
        first_token_seconds=round(entry.first_token, DIGITS) or None,
        preemptions=entry.preemptions,
        attempts=entry.attempts,
        failovers=list(entry.failovers),
        parts=parts,
        timeline=timeline,
    )


def _timeline(entry: RequestEntry) -> list[Stretch]:
    marks = [(round(at - entry.arrived, DIGITS), state, on) for at, state, on in entry.marks]
    marks = [(0.0, "prepare", ""), *marks, (round(entry.seconds, DIGITS), "", "")]
    timeline: list[Stretch] = []
    start = 0.0
    for (_, state, replica), (end, following, _) in pairwise(marks):
        if state == "no_replica" and following == "queued" and end - start < NOTABLE_SECONDS:
            continue
        if timeline and (timeline[-1].state, timeline[-1].replica) == (state, replica or None):
            start = timeline.pop().start
        seconds = round(end - start, DIGITS)
        timeline.append(Stretch(state, PARTS.get(state, "queue"), start, seconds, replica or None))
        start = end
    return timeline
