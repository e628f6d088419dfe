"""Where a request's next attempt runs: on one replica, or first on a prefill replica."""

from dataclasses import dataclass

from sluice.services.gateway.routing.attempts import RoutedRequest
from sluice.services.gateway.routing.fleet import Fleet
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Way


@dataclass(slots=True)
class Placement:
    """The replica for an attempt, and where and how it hands its KV off."""

    replica: ReplicaStatus
    decoder: ReplicaStatus | None = None  # set if `replica` is to make the first token only
    way: Way | None = None


def place(fleet: Fleet, routed: RoutedRequest, through_store: bool) -> Placement | None:
    """Choose where a request runs next, or None. A prefill replica decodes if no other is left."""
    serving = fleet.serving
    if routed.submit.attachments:  # if none can load them, a replica's answer says why
        serving = [status for status in serving if routed.may_load_on(status)] or serving
    able = [status for status in serving if status.replica not in routed.full_replicas]
    decoders = [status for status in serving if status.role != "prefill"] or serving
    decoders = [status for status in decoders if status.replica not in routed.full_replicas]
    if not decoders:
        return None
    # If it fits nowhere, a replica's refusal says why.
    decoders = [status for status in decoders if routed.fits(status)] or decoders
    if routed.sink.tokens:  # other arithmetic may change the rest, but that beats losing it
        decoders = [s for s in decoders if s.arithmetic == routed.arithmetic] or decoders
    decoder = fleet.pick(decoders, routed.submit)
    if routed.sink.tokens or decoder.role == "prefill" or not routed.fits(decoder):
        return Placement(decoder)
    if decoder.load.room is not None and fleet.load(decoder) >= decoder.load.room:
        return Placement(decoder)  # to be refused now: after a handoff it could not be
    prefillers = [
        status
        for status in able
        if status.role == "prefill"
        and status.arithmetic == decoder.arithmetic
        and status.capacity
        and len(routed.submit.prompt) < status.capacity.max_request_tokens
        and _way(status, decoder, through_store)
    ]
    if not prefillers:
        return Placement(decoder)
    prefiller = fleet.pick(prefillers, routed.submit)
    return Placement(prefiller, decoder, _way(prefiller, decoder, through_store))


def _way(source: ReplicaStatus, target: ReplicaStatus, through_store: bool) -> Way | None:
    if not (source.transfers.machine and target.transfers.machine):
        return None
    if source.transfers.machine == target.transfers.machine and not through_store:
        return "direct"
    return "store" if source.transfers.has_store and target.transfers.has_store else None
