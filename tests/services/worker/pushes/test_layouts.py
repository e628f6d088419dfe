"""Where tensors lie in broadcasts, and how broadcasts fill buffers."""

import random

import pytest

from sluice.services.worker.pushes import layouts
from sluice.services.worker.pushes.layouts import in_batches, lay_out
from sluice.shared.errors import SluiceError


@pytest.mark.parametrize(
    ("sizes", "whole", "split"),
    [  # as vLLM 0.26 and 0.35 cut them, with a buffer of 1,024
        ([602, 600, 600, 100], [1202, 700], [1024, 900]),
        ([1024, 2], [1026], [1024, 2]),
        ([1010, 4], [1014], [1010, 4]),
        ([3000], [3000], [1024, 1024, 952]),
        ([2, 0, 2], [4], [18]),
    ],
)
def test_the_packed_layouts_are_vllms(sizes, whole, split):
    for packing, wanted in {"whole": whole, "split": split}.items():
        assert [end - start for start, end in lay_out(sizes, packing, 1024).broadcasts] == wanted


def test_a_buffer_that_would_make_millions_of_broadcasts_is_refused():
    with pytest.raises(SluiceError, match="too small"):
        lay_out([1 << 40], "split", 16)


@pytest.mark.parametrize("packing", ["each", "flat", "whole", "split"])
def test_each_tensor_is_whole_in_one_batch_and_carried_bytes_are_in_the_last(packing, monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(layouts, "BATCH_BYTES", rng.choice([1, 100, 1000]))
        sizes = [rng.choice([1, 16, 50, 64, 700]) for _ in range(rng.randint(1, 12))]
        layout = lay_out(sizes, packing, rng.randint(16, 300))
        batches = list(in_batches(sizes, layout))
        assert [one for batch in batches for one in batch.broadcasts] == layout.broadcasts
        assert [size for batch in batches for size, _ in batch.tensors] == sizes
        for last, batch in zip([None, *batches], batches, strict=False):
            assert all(batch.start <= at <= batch.end - size for size, at in batch.tensors)
            first = batch.broadcasts[0][0]
            assert batch.start == first or last.start <= batch.start < first == last.end
