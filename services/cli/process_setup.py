"""What a Sluice process sets for itself as it starts: its log format and its limit on sockets."""

import contextlib
import logging
import resource

CHATTY_LIBRARIES = ["httpcore", "httpcore2", "httpx", "httpx2", "urllib3", "filelock", "uvicorn"]
OPEN_FILES = 65536


def configure_logging(service: str) -> None:
    logging.basicConfig(
        level=logging.INFO,
        format=f"%(asctime)s %(levelname)-7s {service:<10} %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        force=True,
    )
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
