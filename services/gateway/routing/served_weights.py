"""Decides which weights a gateway serves under its model's name, and which replicas have them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from sluice.shared.protocol.control import CheckpointId, Control
from sluice.shared.protocol.status import ReplicaStatus


class ServedWeights:
    """Checks each replica's weights against the gateway's MODEL and the committed digest.

    Until an update, that digest is the control state's `origin`, which a gateway proposes.
    """

    def __init__(self, founders: Collection[str], checkpoint: CheckpointId | None) -> None:
        """Under `sluice serve`, its own replicas are the `founders`, and need no checking.

        A gateway that runs as a single service has none, and checks against its `checkpoint`.
        """
        self.checkpoint = checkpoint
        self.proposal: tuple[str | None, str] | None = None  # an origin to commit: (old, new)
        self.has_served = False  # from then on, an update is meant for this gateway too
        self._founders = founders
        self._origin: str | None = None  # the digest that this gateway takes for its MODEL's
        self._is_verified = False

    def problem(self, status: ReplicaStatus, control: Control | None) -> str | None:
        """Why the replica's weights must not be served."""
        if status.lacks_weights:
            return (
                "Its worker lacks the committed weights. They were pushed, and neither its "
                "--data-dir nor a sibling there has a copy. Update the weights again."
            )
        mine, is_updated = self.checkpoint, control and control.weights and not status.origin
        if mine and (its := status.checkpoint) and not is_updated and not mine.matches(its):
            if mine.matches(its) is None:
                return (
                    f"Its worker was started on {its.model}, and the gateway cannot check that "
                    f"against its own {mine.model}, as one of them has no weight files. If they "
                    "are one model, give every service the same --served-model-name."
                )
            return (
                f"Its worker was started on {its.model}, with other weights than the "
                f"gateway's {mine.model}. Start both on the same MODEL, or update every replica by "
                "POST /admin/weights."
            )
        if mine and control and (other := self._other_updated_model(mine, control)):
            return (
                f"The committed weights are an update of {other.model}, and the gateway's MODEL is "
                f"{mine.model}. To serve that, commit it by POST /admin/weights."
            )
        origin = self.proposal[1] if self.proposal else control and control.origin
        if origin and status.origin not in (None, origin):
            return (
                f"It has the weights {status.origin!s:.12}, and the committed ones are "
                f"{origin:.12}. Start it on those, or update every replica by POST /admin/weights."
            )
        return None

    def choose_origin(self, members: list[ReplicaStatus], control: Control) -> None:
        """Propose as the origin the digest of the first replicas of this gateway's MODEL.

        Single services have no new run to mark a new start. There, a gateway that finds none of
        those on the recorded weights takes it that they were changed on purpose.
        """
        if self._is_verified:
            return self._restore_origin({status.origin for status in members}, control)
        found: dict[bool | None, Counter[str]] = defaultdict(Counter)
        for status in members:
            if status.origin and (not self._founders or status.replica in self._founders):
                found[self._matches(status)][status.origin] += 1
        if origins := found[True] or (self._origin is None and found[None]):
            old, commonest = control.origin, origins.most_common(1)[0][0]
            keeps_old = old and (old in origins or self._founders)
            self._origin = old if keeps_old else commonest
            self.proposal = None if keeps_old else (old, commonest)
            self._is_verified = bool(found[True])

    def _restore_origin(self, origins: set[str | None], control: Control) -> None:
        """Propose this gateway's origin again, once another MODEL's replicas have gone."""
        is_gone = control.origin and control.origin not in origins
        if is_gone and self._origin and self._origin in origins and not self.proposal:
            self.proposal = control.origin, self._origin

    def _matches(self, status: ReplicaStatus) -> bool | None:
        """Whether the replica is proven to have this gateway's MODEL. None if no check applies."""
        mine, its = self.checkpoint, status.checkpoint
        return bool(mine.matches(its)) if mine and its else None

    def _other_updated_model(self, mine: CheckpointId, control: Control) -> CheckpointId | None:
        """The model that the committed update was made to, unless it is shown to be this one.

        Names count too: a trainer may overwrite MODEL, or start a gateway on the update's folder.
        """
        base, weights = control.updated_model, control.weights
        if self.has_served or not (base and weights) or mine.matches(base):
            return None
        names = mine.model, str(Path(mine.model).expanduser().resolve())
        return None if base.model in names or weights.source in names else base
