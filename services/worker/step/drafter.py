"""Drafter: what the runner calls around a step. `kernels/drafts.py` says how drafts are checked.

    stage ─▶ before_forward ─▶ forward ─▶ sample ─▶ after_draws

A drafter only launches work, and never waits for the device. Its drafts may be wrong in any way,
as long as they are tokens of the vocabulary and the same on every rank.
"""

from dataclasses import dataclass

from sluice.kernels.ops import Shape
from sluice.kernels.state.rows import Step
from sluice.services.worker.step.extras import PinnedArrays
from sluice.shared.protocol.messages import Admit


@dataclass
class StagedStep:
    """A step as `Ops.stage` has padded it, with pinned memory that lasts until it ends."""

    step: Step
    shape: Shape
    runs: int
    arrays: PinnedArrays


class Drafter:
    """The hooks of a drafter. This one makes no drafts."""

    def reset(self) -> None:
        """Forget every row, and all that was learnt from them."""

    def admit(self, admit: Admit) -> None:
        """Take note of a new row, before its step is staged."""

    def before_forward(self, staged: StagedStep) -> None:
        """Finish the drafts that this step runs."""

    def after_draws(self, staged: StagedStep, depth: int) -> None:
        """See the step's tokens, and give each row that drew `depth` drafts, which may be 0.

        Only the first must be there before the next step's `before_forward`.
        """
