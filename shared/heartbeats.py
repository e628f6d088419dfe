"""Reading the heartbeats of a replica's scheduler and worker."""

from typing import Any, TypeVar

import msgspec

from sluice.shared import keys
from sluice.shared.messages import ReplicaStatus, WorkerBeat
from sluice.shared.presence import is_present

Beat = TypeVar("Beat", ReplicaStatus, WorkerBeat)


def decode_beat(data: bytes | None, kind: type[Beat]) -> Beat | None:
    try:
        return None if data is None else msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError:  # another version's, which lapses soon
        return None


def live_scheduler(client: Any, replica: str) -> ReplicaStatus | None:
    status = decode_beat(client.get(keys.replica_status(replica)), ReplicaStatus)
    return status if status and is_present(client, status.presence) else None


def live_worker(client: Any, replica: str) -> WorkerBeat | None:
    beat = decode_beat(client.get(keys.worker_heartbeat(replica)), WorkerBeat)
    return beat if beat and is_present(client, beat.presence) else None
