"""The figures in a replica's heartbeat."""

from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.intake import Intake
from sluice.shared.protocol.status import ReplicaStatus


def report_load(status: ReplicaStatus, intake: Intake) -> None:
    scheduler = intake.scheduler
    status.load.running = len(scheduler.running) if scheduler else 0
    status.load.waiting = len(intake.requests) - status.load.running
    status.load.room = status.capacity.max_rows + intake.max_waiting if status.capacity else 0
    status.stats.used_blocks = scheduler.pool.num_used if scheduler else 0
    status.stats.cached_blocks = scheduler.pool.num_cached if scheduler else 0
    status.control.weight_version = intake.weight_version or None


def report_tiers(status: ReplicaStatus, tiers: Tiers) -> None:
    transfers, status.stats.lost_blocks = tiers.transfers, tiers.offloader.lost_blocks
    service, host = transfers.service, transfers.host
    status.stats.pids["cache_transfer"] = service.process.pid if service else None
    status.transfers.assignment, status.stats.moved = transfers.assignment, transfers.moved
    status.stats.outcomes = dict(transfers.outcomes)
    status.stats.host_blocks = host.num_blocks, host.num_used, host.num_cached
    status.transfers.machine = service.process.namespace if service and service.pool else ""
    status.transfers.has_store = bool(service and service.has_store)
