"""When Python collects cycles. At its usual pace, that takes a seventh of a service's imports."""

import gc

RARE_THRESHOLD = 20_000  # new objects between two collections
USUAL_THRESHOLD = gc.get_threshold()[0]


def collect_rarely() -> None:
    gc.set_threshold(RARE_THRESHOLD)


def collect_as_usual() -> None:
    """End `collect_rarely`, and spare later collections all that exists now."""
    gc.freeze()
    gc.set_threshold(USUAL_THRESHOLD)
