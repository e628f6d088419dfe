"""Reusing a decode step's tables and attention metadata for up to 16 steps of the same runs.

They hold only upper bounds of the lengths, which the kernels clamp to the row state. So the host
plans for a little more than it needs, and then has nothing to send for a while. With a small model,
that planning would take longer than the step.
"""

from sluice.kernels.ops import Shape
from sluice.kernels.state.rows import Rows, Step

ROOM = 15  # tokens that each row may grow by


class ReusableMetadata:
    """A record of the step whose tables are on the device, to tell which later steps they serve."""

    def __init__(self, rows: Rows, step: Step, shape: Shape, runs: int) -> None:
        self.staged = shape, runs
        self._identity = _identity(rows, step)
        self._contexts = step.contexts + room_for(step)

    def covers(self, rows: Rows, step: Step) -> bool:
        """True if a step has the same runs, and none has outgrown its planned context."""
        is_same = _identity(rows, step) == self._identity
        return is_same and bool((step.contexts <= self._contexts).all())


def room_for(step: Step) -> int:
    """Return the tokens of growth to plan for: ROOM if the step only decodes, else 0."""
    return ROOM if step.num_tokens == len(step.rows) else 0


def _identity(rows: Rows, step: Step) -> tuple[int | bytes, ...]:
    """Identify a step's runs. Drafts are further runs of a row, so this covers offsets too."""
    return rows.admissions, step.rows.tobytes(), step.counts.tobytes()
