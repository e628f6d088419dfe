"""Programs written against an earlier release import these names, and pass fields by position."""

from sluice.services.gateway import aborts
from sluice.services.gateway.pipeline import link
from sluice.shared.messages import ReplicaStatus


def test_a_constant_that_moved_is_still_in_its_first_module():
    assert link.ABORT_SECONDS == aborts.ABORT_SECONDS


def test_new_fields_of_a_status_come_after_the_released_ones():
    assert ReplicaStatus.__struct_fields__.index("drafts_kept") == 33
