"""What a Sluice process sets for itself as it starts: its log format and its limit on sockets."""

import contextlib
import logging
import resource

from sluice.shared.telemetry.logs import JsonFormat, TextFormat

CHATTY_LIBRARIES = ["httpcore", "httpcore2", "httpx", "httpx2", "urllib3", "filelock", "uvicorn"]
OPEN_FILES = 65536


def configure_logging(service: str, log_format: str = "text") -> None:
    handler, as_json = logging.StreamHandler(), log_format == "json"
    handler.setFormatter(JsonFormat(service) if as_json else TextFormat(service))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(as_json)
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(logging.WARNING)
    for library in ("alembic", "celery", "kombu"):  # Celery's warnings come with tracebacks
        logging.getLogger(library).setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own


def allow_many_sockets() -> None:
    """Each stream is a socket, and the usual soft limit is 1024 (256 on macOS)."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
