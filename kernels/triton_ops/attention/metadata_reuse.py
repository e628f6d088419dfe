"""A decoding step's tables stand for the next steps of the same runs.

They hold only upper bounds of the lengths, which the kernels clamp to the row state. So the host
plans for a little more than it needs, and then has nothing to send for a while. With a small model,
that planning would take longer than the step.
"""

from sluice.kernels.ops import Shape
from sluice.kernels.state.rows import Rows, Step

ROOM = 15  # tokens that each row may grow by


class Standing:
    def __init__(self, rows: Rows, step: Step, shape: Shape, runs: int) -> None:
        self.staged = shape, runs
        self._identity = _identity(rows, step)
        self._contexts = step.contexts + room_for(step)

    def covers(self, rows: Rows, step: Step) -> bool:
        is_same = _identity(rows, step) == self._identity
        return is_same and bool((step.contexts <= self._contexts).all())


def room_for(step: Step) -> int:
    return ROOM if step.num_tokens == len(step.rows) else 0


def _identity(rows: Rows, step: Step) -> tuple[int | bytes, ...]:
    """A row's drafts are further runs of that row, so these decide the offsets too."""
    return rows.admissions, step.rows.tobytes(), step.counts.tobytes()
