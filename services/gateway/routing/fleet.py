"""The replicas as one gateway sees them: which are fit to serve, and which gets a request."""

import logging
from collections import Counter
from collections.abc import Collection

from sluice.services.gateway.routing.affinity import Affinity, Prefixes
from sluice.services.gateway.routing.served_weights import ServedWeights
from sluice.shared.protocol.control import CheckpointId, Control
from sluice.shared.protocol.messages import Submit
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.version import PROTOCOL_VERSION, version_problem

log = logging.getLogger(__name__)

# A replica with a request's prefix gets it while it leads the least loaded by no more than the
# larger of these: a rollout group's size, and a share of that one's load.
LEAD_REQUESTS, LEAD_SHARE = 16, 0.25


class Fleet:
    """The replicas' latest statuses, which of them may serve, and this gateway's load on each."""

    def __init__(
        self,
        model: str = "",
        founders: Collection[str] = (),
        deterministic: bool = False,
        checkpoint: CheckpointId | None = None,
    ) -> None:
        """`model` is a config's fingerprint. `founders` and `checkpoint` are ServedWeights'."""
        self.statuses: dict[str, ReplicaStatus] = {}
        self.fit: list[ReplicaStatus] = []  # ready, on the right model and weights
        self.serving: list[ReplicaStatus] = []  # of those, the ones that are not draining
        self.mine: Counter[str] = Counter()  # this gateway's requests, by replica
        self.gateways = 1
        self.redis_problem: str | None = None  # why Redis does not serve this gateway now
        self.weights = ServedWeights(founders, checkpoint)
        self._model = model
        self._deterministic = deterministic
        self._others: dict[str, int] = {}
        self._affinity = Affinity()
        self._last: tuple[list[int], object, Prefixes] | None = None
        self._control: Control | None = None
        self._least_revision = 1
        self._reported: dict[str, str] = {}

    # Who is fit

    @property
    def members(self) -> list[ReplicaStatus]:
        """The replicas that take part in admin operations: on any weights, and of any version."""
        return [s for s in self.statuses.values() if not (self._is_foreign(s) or _is_opaque(s))]

    @property
    def opaque(self) -> list[str]:
        """The replicas that should take part, but whose progress this version cannot read."""
        return [n for n, s in self.statuses.items() if _is_opaque(s) and not self._is_foreign(s)]

    def request_limits(self) -> list[int]:
        """The most tokens that a request may have, on each replica that could finish it."""
        decoding = (status.capacity for status in self.members if status.role != "prefill")
        return [capacity.max_request_tokens for capacity in decoding if capacity]

    def follow(self, control: Control, applied: bool) -> None:
        """Take a new control state. Once it is applied, a replica that missed it is left out."""
        if self._control is None or control.revision >= self._control.revision:
            self._control = control
        if applied:
            self._least_revision = max(self._least_revision, control.recomputed, control.updated)
        self._sort()

    def see(self, statuses: list[ReplicaStatus]) -> None:
        """Take the replicas' latest statuses."""
        self.statuses = {status.replica: status for status in statuses}
        self._others = {
            s.replica: max(0, s.load.running + s.load.waiting - self.mine[s.replica])
            for s in statuses
        }
        self.mine = +self.mine
        self._sort()

    def problem(self, status: ReplicaStatus) -> str | None:
        """Why a replica is kept out of the routing, if that will not pass by itself."""
        if status.protocol != PROTOCOL_VERSION:
            return version_problem("scheduler", status.protocol, "gateway")
        if status.problem:
            return status.problem
        if self._is_foreign(status):
            return "Its config.json differs from the gateway's. Start it on the same MODEL."
        if self._deterministic and status.ready and not status.deterministic:
            return "The gateway has --deterministic, and its worker --cpu-ops paddle. Drop either."
        return self.weights.problem(status, self._control)

    def _is_foreign(self, status: ReplicaStatus) -> bool:
        return bool(status.problem or (self._model and status.model not in ("", self._model)))

    def _sort(self) -> None:
        if self._control:
            self.weights.choose_origin(self.members, self._control)
        problems = {name: p for name, s in self.statuses.items() if (p := self.problem(s))}
        for name, problem in problems.items() - self._reported.items():
            log.warning("Replica %s is kept out of the routing. %s", name, problem)
        self._reported = problems
        self.fit = [
            status
            for status in self.statuses.values()
            if status.ready
            and status.replica not in problems
            and (status.control.follows is None or status.control.follows >= self._least_revision)
        ]
        self.serving = [status for status in self.fit if not status.draining]
        self.weights.has_served |= bool(self.fit and self._control)

    # Who gets a request

    def load(self, status: ReplicaStatus) -> int:
        """A replica's requests. This gateway's are exact, and the others' a heartbeat old."""
        return self.mine[status.replica] + self._others.get(status.replica, 0)

    def pick(self, among: list[ReplicaStatus], submit: Submit) -> ReplicaStatus:
        """Choose a replica for a request, by prefix affinity and then by load."""
        least = min(among, key=self.load)
        if len(among) == 1:
            return least
        prefixes = self._prefixes(submit)
        open_ = {s.replica: s for s in among if not self._is_swamped(s, least)}
        names = self._affinity.holders(prefixes, open_)
        if not names and self.gateways > 1:  # the rest of its group may come by another gateway
            names = list(filter(None, [prefixes.home(open_)]))
        chosen = min((open_[name] for name in names), key=self.load, default=least)
        self._affinity.record(prefixes, chosen.replica, self.statuses)
        return chosen

    def _is_swamped(self, status: ReplicaStatus, least: ReplicaStatus) -> bool:
        assert status.capacity and least.capacity, "a ready replica has a worker"
        load, lowest = self.load(status), self.load(least)
        if load >= status.capacity.max_rows and lowest < least.capacity.max_rows:
            return True  # the request would queue here, and run at once there
        return load - lowest >= max(LEAD_REQUESTS, LEAD_SHARE * lowest)

    def _prefixes(self, submit: Submit) -> Prefixes:
        """A Submit's prefixes. The last are kept, as a prompt's choices come one after another."""
        prompt, rest = submit.prompt, (submit.cache_salt, submit.attachments)
        if not self._last or self._last[0] is not prompt or self._last[1] != rest:
            self._last = prompt, rest, Prefixes(prompt, *rest)
        return self._last[2]


def _is_opaque(status: ReplicaStatus) -> bool:
    return status.protocol != PROTOCOL_VERSION and status.control.follows is None
