"""`sluice probe`: whether one service is up, for a container's health check."""

import http.client
import os

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import REDIS_DOWN, connect
from sluice.shared.errors import SluiceError
from sluice.shared.local_gateway import status_of
from sluice.shared.pipeline import choose_stage
from sluice.shared.protocol import stages
from sluice.shared.settings import Settings

HEARTBEATS = {
    "scheduler": redis_keys.replica_status,
    "worker": redis_keys.worker_heartbeat,
    "cache-transfer": redis_keys.transfer_status,
}
LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
PATIENCE_SECONDS = 5


def run_probe(service: str, settings: Settings, liveness: bool) -> None:
    """Raise unless a service is up. With `liveness`, only if restarting it could help."""
    if service == "gateway":
        return _ask_gateway(settings, "/live" if liveness else "/health")
    if service == "stage":
        stage = choose_stage(settings, os.environ.get("SLUICE_STAGE") or None)
        key = stages.status_key(stage.name, settings.replica_id)
    elif service in HEARTBEATS:
        key = HEARTBEATS[service](settings.replica_id)
    else:
        known = ", ".join(["gateway", *HEARTBEATS, "stage"])
        raise SluiceError(f"SERVICE is {known}, and not {service!r}.")
    try:
        with connect(settings.redis_url) as client:
            is_up = client.exists(key)
    except (SluiceError, *REDIS_DOWN) as error:
        if liveness and settings.redis_url:
            return
        raise SluiceError(str(error)) from error
    if not is_up:
        raise SluiceError(f"The {service} of replica {settings.replica_id} has no heartbeat.")


def _ask_gateway(settings: Settings, path: str) -> None:
    host = LOOPBACK.get(settings.host, settings.host)
    try:
        status = status_of(settings, host, settings.port, path, PATIENCE_SECONDS)
    except (OSError, http.client.HTTPException) as error:
        raise SluiceError(f"No gateway answers on port {settings.port}: {error}") from error
    if status != 200:
        raise SluiceError(f"The gateway answers {path} with {status}.")
