"""The push routes' choice of a packed layout."""

import pytest

from sluice.services.gateway.admin.pushes.vllm import JoinedGroup, VllmBucket, packing_of


@pytest.mark.parametrize(
    ("in_update", "in_init", "version", "packing"),
    [
        (True, False, "0.35", "whole"),  # only releases before 0.28 say it in the update
        (False, False, None, "each"),
        (None, False, "0.35", "each"),
        (None, True, None, "unknown"),
        (None, True, "0.34.1", "whole"),
        (None, True, "0.35.0rc1", "split"),
        (None, True, "0.100", "split"),
        (None, True, "1.0", "split"),
    ],
)
def test_the_layout_is_never_guessed(in_update, in_init, version, packing):
    group = JoinedGroup(packed=in_init)
    assert packing_of(VllmBucket(packed=in_update), group, version) == packing
