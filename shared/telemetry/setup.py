"""Turning tracing on, by the flag or by OpenTelemetry's variables."""

import logging
import os
import sys
from urllib.parse import urlsplit

from sluice.shared.settings import Settings
from sluice.shared.telemetry.spans import Tracer

log = logging.getLogger(__name__)

SDK = "opentelemetry.sdk"


def hold_back_sdk() -> None:
    """Hide the OpenTelemetry SDK until `start_tracing`, or redis-py imports it in every process."""
    sys.modules.setdefault(SDK, None)  # type: ignore[arg-type]


def start_tracing(service: str, settings: Settings) -> Tracer:
    """Return a service's tracer. The SDK is imported only if there is somewhere to send spans."""
    if not (endpoint := traces_endpoint(settings)):
        return Tracer()
    if sys.modules.get(SDK) is None:
        sys.modules.pop(SDK, None)
    from sluice.shared.telemetry.export import Exporter

    return Tracer(Exporter(service, endpoint))


def traces_endpoint(settings: Settings) -> str | None:
    if _variable("SDK_DISABLED").lower() == "true" or _variable("TRACES_EXPORTER") == "none":
        return None
    if flag := settings.otlp_traces_endpoint:
        return flag if urlsplit(flag).path.strip("/") else f"{flag.rstrip('/')}/v1/traces"
    base = _variable("EXPORTER_OTLP_ENDPOINT").rstrip("/")
    endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or (base and f"{base}/v1/traces")
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    # A cluster may set these for every program, so they are no reason to refuse to start.
    if endpoint and (protocol == "grpc" or not endpoint.startswith(("http://", "https://"))):
        log.warning("Not tracing: the OTEL_EXPORTER_OTLP_* variables must name OTLP over HTTP.")
        return None
    return endpoint or None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()
