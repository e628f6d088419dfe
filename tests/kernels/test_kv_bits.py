"""The bits of the KV that tiny models write, which only a new ARITHMETIC_REVISION may change.

Otherwise a store would serve blocks that today's kernels do not compute. If a digest here fails,
raise the revision in `services/worker/kv_fingerprint.py`, and record it here with the new digests.
"""

import platform
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest

from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.services.worker.kv_fingerprint import ARITHMETIC_REVISION
from sluice.shared.protocol.messages import Admit, ChoiceParams, Plan, Reset
from tests.services.worker.driver import start_worker
from tests.tiny_models import PROMPTS

REVISION = 3
# By model, and by what is in FP8 or otherwise differs from the default.
ON_THE_CPU = {
    "llama-llama3-rope": "3012e4aa6bedeb6f",
    "qwen3-yarn": "dbefd091bb7c7e74",
    "qwen3 quantization kv_cache_dtype": "f8b5e3e333fa3c60",
    "deepseek_v3": "cef7ba3c82e3cb8f",
    "ernie4_5_moe": "58941611ad399aad",
    "deepseek_v32": "2ee2722282866c3f",
}
ON_HOPPER = {
    "qwen3": "06dd9d2e5f81ec9c",
    "ernie4_5_moe quantization kv_cache_dtype": "e03401c71f5c2f53",
    "deepseek_v32": "75bced1c91576e15",
}
# The tiny models are too narrow for split-K. By a weight's rows, inputs, itemsize and scale block.
SPLITS = {
    (6144, 4096, 2, 0): 1,
    (4096, 12288, 2, 0): 2,
    (2048, 8192, 2, 0): 4,
    (1024, 3072, 2, 0): 8,
    (576, 1536, 2, 0): 4,
    (1024, 3072, 1, 0): 4,
    (1024, 3072, 1, 128): 2,
}
OPTIONS = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
CHUNKS = [20, 11, 1]  # a prompt's start, more of it, and a decode: two blocks in all


@pytest.fixture
def kv_of(runtime, tiny_model):
    def kv_of(case, triton=False, **settings):
        name, *options = case.split()
        settings |= {option: OPTIONS[option] for option in options}
        settings |= {"max_num_batched_tokens": 32, "max_num_seqs": 1}
        worker = start_worker(runtime, tiny_model(name), triton, **settings)
        worker.handle(Reset("bits"))
        admit = [Admit(0, 0, PROMPTS[2][:32], 0, 33, [1, 2], ChoiceParams(1), 32)]
        for step, count in enumerate(CHUNKS):
            plan = Plan("bits", step, admit=[] if step else admit, rows=[0], counts=[count])
            worker.collect(worker.handle(plan))
        pool = worker.lifecycle.runner.graphs.pool
        kv = np.empty(2 * pool.layout.block_elements, NUMPY_TYPES[pool.layout.dtype])
        first = pool.memory.address + pool.layout.block_bytes
        runtime.device.copy(kv.ctypes.data, first, kv.nbytes)
        runtime.device.synchronize()
        return kv

    return kv_of


def assert_recorded(kv, case, recorded):
    assert np.isfinite(kv.astype(np.float32)).all()
    digest = sha256(kv.tobytes()).hexdigest()[:16]
    found = f'To record for revision {ARITHMETIC_REVISION}: "{case}": "{digest}",'
    assert (ARITHMETIC_REVISION, digest) == (REVISION, recorded[case]), found


@pytest.mark.parametrize("case", ON_THE_CPU)
def test_the_cpus_kernels_write_the_recorded_bits(cpu_runtime, kv_of, monkeypatch, case):
    """With four lanes and fused multiply-adds, which give the same bits on any processor."""
    from sluice.kernels.cpu_ops.jit.target import host_target

    if platform.machine() == "x86_64" and "+fma" not in host_target().features.split(","):
        pytest.skip("this processor has no fused multiply-add")
    target = replace(host_target(), lanes=4, tile_tokens=4)
    for module in ("sluice.kernels.cpu_ops.op_set", "sluice.services.worker.backends.cpu_replay"):
        monkeypatch.setattr(f"{module}.host_target", lambda: target)
    assert_recorded(kv_of(case), case, ON_THE_CPU)


@pytest.mark.parametrize("case", ON_HOPPER)
def test_the_triton_kernels_write_the_recorded_bits(triton_runtime, kv_of, case):
    device = triton_runtime.device
    if (device.capability, device.processors) != ((9, 0), 132):
        pytest.skip("these bits are of an H100 SXM or an H200")
    assert_recorded(kv_of(case, triton=True, dtype="bfloat16"), case, ON_HOPPER)


def test_weights_have_the_recorded_splits(triton_runtime):
    from sluice.kernels.triton_ops.linear.tuning import WeightShape

    found = {sizes: WeightShape(*sizes).splits for sizes in SPLITS}
    assert (ARITHMETIC_REVISION, found) == (REVISION, SPLITS)


@pytest.mark.parametrize(
    ("ops", "case"), [("paddle", "qwen3-yarn"), ("paddle", "deepseek_v3"), ("triton", "qwen3-yarn")]
)
def test_the_other_op_sets_differ_from_those_only_in_rounding(
    cpu_runtime, request, kv_of, case, ops
):
    """Here their last bits come from the machine's BLAS, so no digest can hold them."""
    if ops == "triton":
        request.getfixturevalue("triton_runtime")
    kv = kv_of(case, triton=ops == "triton", cpu_ops="paddle")
    np.testing.assert_allclose(kv, kv_of(case), atol=2e-4)
