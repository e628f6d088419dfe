"""Reading the heartbeats of a replica's services, which may be of another protocol version."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from sluice.shared.bus import redis_keys
from sluice.shared.bus.presence import is_present
from sluice.shared.protocol.messages import WorkerBeat
from sluice.shared.protocol.status import ControlProgress, ReplicaStatus
from sluice.shared.protocol.version import PROTOCOL_VERSION


class Header(Struct):
    """The fields that a heartbeat of any protocol version can be read for."""

    protocol: int = 0
    replica: str = ""
    presence: str = ""


class CommonStatus(Struct):
    """The fields of a status by which gateways of any version see an admin operation through.

    The model's fingerprint is not one, as two releases may make different ones of one config.
    """

    problem: str | None = None
    control: ControlProgress = msgspec.field(default_factory=ControlProgress)


def read_header(data: bytes) -> Header:
    try:
        return msgspec.msgpack.decode(data, type=Header)
    except msgspec.DecodeError:
        return Header()


def decode_status(data: bytes) -> ReplicaStatus:
    """Decode a replica's status. One of another protocol version reads as not ready."""
    if (header := read_header(data)).protocol == PROTOCOL_VERSION:
        return msgspec.msgpack.decode(data, type=ReplicaStatus)
    try:
        common = msgspec.msgpack.decode(data, type=CommonStatus)
    except msgspec.DecodeError:
        common = CommonStatus()
    return ReplicaStatus(
        instance="", ready=False, capacity=None, **asdict(header), **asdict(common)
    )


def decode_worker_beat(data: bytes) -> WorkerBeat:
    if (header := read_header(data)).protocol == PROTOCOL_VERSION:
        return msgspec.msgpack.decode(data, type=WorkerBeat)
    return WorkerBeat("", header.presence, protocol=header.protocol)


def live_scheduler(client: Any, replica: str) -> ReplicaStatus | None:
    data = client.get(redis_keys.replica_status(replica))
    status = decode_status(data) if data else None
    return status if status and is_present(client, status.presence) else None


def live_worker(client: Any, replica: str) -> WorkerBeat | None:
    data = client.get(redis_keys.worker_heartbeat(replica))
    beat = decode_worker_beat(data) if data else None
    return beat if beat and is_present(client, beat.presence) else None
