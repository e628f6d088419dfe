"""What a control state asks of a worker."""

from sluice.shared.protocol.control import Control, MemoryTag
from sluice.shared.protocol.messages import StageWeights


def asleep_in(control: Control) -> tuple[MemoryTag, ...]:
    """A worker takes its memory back before the wake commits, as that is what may fail."""
    waking = control.preparing.asleep if control.preparing else None
    return control.asleep if waking is None else waking


def incarnation_of(control: Control) -> tuple[object, ...]:
    """All that cannot change within an incarnation."""
    wanted = control.preparing
    attempt_to_wake = wanted.operation if wanted and wanted.asleep is not None else None
    sleep = asleep_in(control), control.sleep_level, attempt_to_wake
    return control.weights, control.generation, control.recomputed, sleep


def stage_of(control: Control) -> StageWeights:
    wanted = control.preparing
    return (
        StageWeights(wanted.operation, wanted.stage)
        if wanted and wanted.stage
        else StageWeights("", None)
    )
