"""Timing kernels on a card, as a server runs them: replayed from a graph."""

import statistics
from collections.abc import Callable
from itertools import pairwise

from sluice.kernels.runtime.base import Runtime


def microseconds(runtime: Runtime, launch: Callable[[], object], replays: int = 5) -> float:
    """The median time of all that `launch` puts on the stream."""
    launch()
    graph = runtime.capture(launch)
    graph.replay()
    events = [runtime.device.event() for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].wait()
    return 1e6 * statistics.median(
        event.seconds_since(earlier) for earlier, event in pairwise(events)
    )
