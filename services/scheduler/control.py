"""Following the control state: clears, pauses, aborts and drains, and their acknowledgement.

A new control state takes effect between steps, and is acknowledged once the worker and the transfer
service have followed.
"""

from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.handoff.prefill_side import PrefillSide
from sluice.services.scheduler.incarnations import Incarnations
from sluice.services.scheduler.intake import Intake
from sluice.shared.protocol.control import TIERS, Control, Prepared, Tier
from sluice.shared.protocol.status import ControlProgress


class ControlFollower:
    """Applies each new control state to the replica, and records how far that has come."""

    def __init__(
        self,
        progress: ControlProgress,
        incarnations: Incarnations,
        intake: Intake,
        tiers: Tiers,
        prefill_side: PrefillSide,
    ) -> None:
        self._progress = progress
        self._incarnations = incarnations
        self._intake = intake
        self._tiers = tiers
        self._prefill_side = prefill_side
        self._next: Control | None = None
        progress.follows = 0

    @property
    def current(self) -> Control:
        return self._incarnations.control

    @property
    def is_changing(self) -> bool:
        """True while a new state waits for the steps in flight."""
        return self._next is not None

    def see(self, control: Control | None) -> None:
        known = self._next or self.current
        if control and (control.database != known.database or control.revision > known.revision):
            self._next = control

    def apply_if_due(self) -> None:
        if self._next is None or not self._incarnations.is_between_steps:
            return
        old, new, self._next = self.current, self._next, None
        self._tiers.transfers.epoch = new.epoch if new.gate_is_open else None
        self._intake.revision = self._progress.follows = new.revision
        self._progress.paused, self._progress.sleeping = new.paused, bool(new.asleep)
        self._intake.observer.followed(new)
        if old.database == new.database:  # what was asked before this process began is done
            if new.aborted != old.aborted:
                self._prefill_side.abort(None)
                self._intake.abort(None)
            tiers = {tier for tier in TIERS if new.cleared.get(tier) != old.cleared.get(tier)}
            self._clear(tiers, new.revision)
        self._intake.set_draining(bool(new.preparing and new.preparing.drain))
        self._incarnations.follow(new)

    def acknowledge(self) -> None:
        """Record the current revision as done, if the worker and the transfer service follow it."""
        worker_follows = self._incarnations.ready or not self._incarnations.worker
        if worker_follows and self._tiers.transfers.service_is_in_step:
            self._progress.revision = self.current.revision
            self._progress.prepared = self._prepared()

    def _prepared(self) -> Prepared | None:
        wanted, ready = self.current.preparing, self._incarnations.ready
        if wanted is None:
            return None
        if wanted.drain and (self._prefill_side.held or not self._intake.is_drained):
            return None
        if (wanted.stage or wanted.adapter) and ready:
            staged = self._incarnations.staged
            return staged if staged and staged.operation == wanted.operation else None
        error = ready.wake_error if ready and wanted.asleep is not None else None
        return Prepared(wanted.operation, error=error)

    def _clear(self, tiers: set[Tier], revision: int) -> None:
        transfers = self._tiers.transfers
        if tiers:
            transfers.disown()
            self._tiers.offloader.forget()
            self._prefill_side.withdraw()
        if "device" in tiers and self._intake.scheduler:
            self._intake.scheduler.clear_prefixes()
        if "host" in tiers:
            transfers.host.forget()
        if "store" in tiers:
            transfers.purge_store(revision)
