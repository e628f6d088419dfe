"""The figures in a replica's heartbeat."""

from sluice.services.scheduler.cache.transfers import Transfers
from sluice.services.scheduler.intake import Intake
from sluice.shared.protocol.messages import ReplicaStatus


def report_load(status: ReplicaStatus, intake: Intake) -> None:
    scheduler = intake.scheduler
    status.running = len(scheduler.running) if scheduler else 0
    status.waiting = len(intake.requests) - status.running
    status.room = status.capacity.max_rows + intake.max_waiting if status.capacity else 0
    status.used_blocks = scheduler.pool.num_used if scheduler else 0
    status.cached_blocks = scheduler.pool.num_cached if scheduler else 0
    status.non_finite = intake.non_finite
    status.weight_version = intake.weight_version or None


def report_transfers(status: ReplicaStatus, transfers: Transfers) -> None:
    service, host = transfers.service, transfers.host
    status.pids["cache_transfer"] = service.process.pid if service else None
    status.assignment, status.moved = transfers.assignment, transfers.moved
    status.outcomes = dict(transfers.outcomes)
    status.host_blocks = host.num_blocks, host.num_used, host.num_cached
    status.machine = service.process.namespace if service and service.pool else ""
    status.has_store = bool(service and service.has_store)
