"""A request's entry in the record, and the filter that finds it.

An entry holds ids, counts, times and our own codes. It has no error's message and no field's name,
as those may quote the request.
"""

import heapq
import math
import time
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec import Struct

from sluice.services.gateway.telemetry.middleware import CLIENT_LEFT, RequestTrace
from sluice.services.gateway.telemetry.timeline import ChoiceTimeline, Mark
from sluice.shared.telemetry.logs import MAX_ID_LENGTH

MAX_NAMES = 8  # of a request whose prompts each have one
FAILED = ("error", "refused")
REFUSALS = ("queue_full", "too_long", "asleep")  # by a replica
RANKS = {"error": 0, "": 1, "abort": 2, "stop": 4}  # a request ends as its lowest choice does


class RequestEntry(Struct, array_like=True, gc=False):
    """One request, as it is stored. A new field goes last, with a default."""

    started_at: float
    arrived: float  # the same moment, on the clock of its marks
    seconds: float
    route: str
    is_batch: bool
    key_id: str
    id: str
    names: list[str]  # its X-Request-Id or its batch's id, and those in its body
    trace_id: str
    status: int
    ending: str = ""  # empty while it runs
    error: str = ""
    choices: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: float = 0.0
    preemptions: int = 0
    attempts: int = 0
    failovers: Sequence[str] = ()
    marks: Sequence[Mark] = ()  # of the choice that kept it waiting longest
    adapters: Sequence[str] = ()
    image_tokens: int = 0  # of its prompt tokens


def entry_of(trace: RequestTrace, has_ended: bool) -> RequestEntry:
    choices = trace.choices
    choice = choices[0] if len(choices) == 1 else _combined(trace)
    ending, error = choice.ending if has_ended else "", ""
    if has_ended and (choice.failure or trace.code or trace.status != 200 or not ending):
        ending, error = _bad_ending(trace, choice)
    names = [trace.request_id] if trace.request_id != trace.id else []
    if trace.names:
        names += _first_few(trace.names)
    adapters = _first_few(trace.adapters) if trace.adapters else ()
    return RequestEntry(
        trace.started_at,
        trace.arrived,
        time.monotonic() - trace.arrived,
        trace.route,
        trace.is_batch,
        trace.key_id,
        trace.id,
        names,
        trace.trace_id,
        trace.status,
        ending,
        error,
        len(choices),
        trace.prompt_tokens,
        choice.cached,
        choice.tokens,
        choice.first_token,
        choice.preemptions,
        choice.attempts,
        choice.failovers,
        choice.marks,
        adapters,
        trace.image_tokens,
    )


def _first_few(names: Sequence[str]) -> list[str]:
    return [name[:MAX_ID_LENGTH] for name in dict.fromkeys(names) if name][:MAX_NAMES]


def _bad_ending(trace: RequestTrace, choice: ChoiceTimeline) -> tuple[str, str]:
    """The ending and the error's code of a request that did not get its whole reply."""
    if choice.failure:
        return "refused" if choice.failure in REFUSALS else "error", choice.failure
    if trace.status == 500 or trace.code == "internal_error":
        return "error", trace.code
    if trace.status in (200, CLIENT_LEFT) or not choice.ending:
        return "client_left", ""
    return "error" if trace.choices else "refused", trace.code


def _combined(trace: RequestTrace) -> ChoiceTimeline:
    """All choices as one, with the marks of the one that is furthest behind or ended last."""
    whole, choices = ChoiceTimeline(), trace.choices
    if not choices:  # it was refused, or is speech alone
        whole.marks = [(trace.arrived, "reply", "")] if trace.status == 200 else []
        whole.ending = "stop"
        return whole
    whole.tokens = sum(choice.tokens for choice in choices)
    whole.cached = sum(choice.cached for choice in choices[:: trace.n])  # a prompt counts once
    whole.preemptions = sum(choice.preemptions for choice in choices)
    whole.first_token = min((c.first_token for c in choices if c.first_token), default=0.0)
    most_moved = max(choices, key=attrgetter("attempts"))
    whole.attempts, whole.failovers = most_moved.attempts, most_moved.failovers
    worst = min(choices, key=lambda choice: RANKS.get(choice.ending, 3))
    whole.ending, whole.failure = worst.ending, worst.failure
    whole.marks = max((choice.marks for choice in choices if choice.marks), key=_lag, default=[])
    return whole


def _lag(marks: list[Mark]) -> tuple[bool, bool, float]:
    at, state, _ = marks[-1]
    return state != "reply", state != "decode", at


class RequestFilter(Struct, kw_only=True):
    """Which requests a search finds. Gateways send it to each other."""

    id: str | None = None  # of the reply, or a name
    name: str | None = None
    key_id: str | None = None
    seconds: float = 0.0  # at least
    failed: bool | None = None
    running: bool | None = None
    before: float | None = None
    limit: int = 100

    def newest(self, entries: Iterable[RequestEntry]) -> list[RequestEntry]:
        """The newest entries that match, each once. Of one that has since ended, the later."""
        found: dict[tuple[float, float], RequestEntry] = {}
        for entry in filter(self._matches, entries):
            identity = entry.started_at, entry.arrived
            if entry.ending or identity not in found:
                found[identity] = entry
        return heapq.nlargest(self.limit, found.values(), key=attrgetter("started_at"))

    def _matches(self, entry: RequestEntry) -> bool:
        return (
            (self.id is None or self.id == entry.id or _is_named(entry, self.id))
            and (self.name is None or _is_named(entry, self.name))
            and self.key_id in (None, entry.key_id)
            and self.failed in (None, entry.ending in FAILED)
            and self.running in (None, not entry.ending)
            and entry.seconds >= self.seconds
            and entry.started_at < (math.inf if self.before is None else self.before)
        )


def spellings(name: str) -> set[str]:
    """How an entry holds a name: cut short, and read as Latin-1 if it came in a header."""
    return {name[:MAX_ID_LENGTH], name.encode()[:MAX_ID_LENGTH].decode("latin-1")}


def _is_named(entry: RequestEntry, name: str) -> bool:
    return bool(entry.names) and not spellings(name).isdisjoint(entry.names)
