"""The runtime's contract, on whichever adapter this machine has, and the choice of adapter."""

import subprocess
import sys

import pytest

from sluice.kernels.runtime import select
from sluice.kernels.runtime_contract import CHECKS
from sluice.shared.errors import SluiceError
from tests.support import free_port

RANK = """
import sys, numpy as np
from sluice.kernels.runtime.{name}_adapter import {name_title}Runtime
rank, runtime = int(sys.argv[1]), {name_title}Runtime(cuda=False)
runtime.join(rank, 2, sys.argv[2])
tensor = runtime.tensor(np.array([1, 10]) * (rank + 1), "float32")
address = tensor.data_ptr()
runtime.all_reduce(tensor)
other = "torch" if runtime.name == "paddle" else "paddle"
print(runtime.download(tensor).tolist(), tensor.data_ptr() == address, other in sys.modules)
"""


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_the_adapter_keeps_the_contract(runtime, check):
    if check.cuda_only and runtime.device.kind != "cuda":
        pytest.skip("needs a card")
    check.run(runtime)


def test_two_ranks_sum_in_place_and_never_import_the_other_framework(runtime):
    script = RANK.format(name=runtime.name, name_title=runtime.name.title())
    address = f"127.0.0.1:{free_port()}"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-c", script, rank, address], stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        for rank in ranks:
            assert rank.communicate(timeout=60)[0].splitlines()[-1] == b"[3.0, 30.0] True False"
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(
    ("usable", "chosen"),
    [
        ({("paddle", "cuda"), ("torch", "cuda"), ("paddle", "cpu")}, ("paddle", True)),
        ({("torch", "cuda"), ("paddle", "cpu")}, ("torch", True)),
        ({("paddle", "cpu")}, ("paddle", False)),
    ],
)
def test_auto_takes_paddle_on_cuda_then_torch_then_the_cpu(monkeypatch, usable, chosen):
    monkeypatch.setattr(select, "_obstacle", lambda *pair: None if pair in usable else "absent")
    monkeypatch.setattr(select, "_open", lambda name, cuda: (name, cuda))
    assert select.select_runtime() == chosen


def test_cuda_without_a_card_says_what_is_missing(cpu_runtime):
    with pytest.raises(SluiceError, match="paddlepaddle-gpu is not installed"):
        select.select_runtime(device="cuda")
