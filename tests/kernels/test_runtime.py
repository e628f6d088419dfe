"""The runtime's contract, on whichever adapter this machine has, and the choice of adapter."""

import subprocess
import sys

import pytest

from sluice.kernels.runtime import select
from sluice.kernels.runtime.device import CpuDevice
from sluice.kernels.runtime_contract import CHECKS
from sluice.shared.errors import SluiceError
from tests.stand_in_cards import BLACKWELL, HOPPER, show_cards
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


def test_a_card_that_the_install_cannot_use_is_not_left_idle_in_silence(
    cpu_runtime, monkeypatch, tmp_path, caplog
):
    show_cards(monkeypatch, tmp_path, HOPPER)
    monkeypatch.setattr(select, "_open", lambda name, cuda: (name, cuda))
    select.select_runtime(device="cpu")
    assert not caplog.text
    assert select.select_runtime() == ("paddle", False)
    assert "NOT ON THE GPU: paddlepaddle-gpu is not installed" in caplog.text
    assert "build paddle-cu129 (requirements/gpu-paddle.txt) or torch-cu130" in caplog.text


def test_a_build_with_no_code_for_blackwell_names_the_right_one(cpu_runtime, monkeypatch, tmp_path):
    if cpu_runtime.name != "paddle":
        pytest.skip("it dresses the CPU's Paddle up as a CUDA build")
    monkeypatch.setattr(select, "_installed", lambda name: name != "paddlepaddle")
    monkeypatch.setattr(select, "_open", lambda name, cuda: (name, cuda))
    monkeypatch.setattr("sluice.kernels.runtime.paddle_adapter.has_cuda", lambda: True)
    for card, cuda in [(HOPPER, "12.6"), (BLACKWELL, "12.9"), (BLACKWELL, "13.0")]:
        show_cards(monkeypatch, tmp_path, card)
        monkeypatch.setattr("paddle.version.cuda_version", cuda)
        assert select.select_runtime() == ("paddle", True)
    monkeypatch.setattr("paddle.version.cuda_version", "12.6")
    with pytest.raises(SluiceError, match=r"CUDA 12\.6, which cannot run .* build paddle-cu129"):
        select.select_runtime()


@pytest.mark.parametrize(
    ("capability", "driver", "allowed"),
    [((9, 0), 12020, False), ((9, 0), 12030, True), ((12, 0), 13000, True), ((8, 9), 13000, False)],
)
def test_dependent_launch_needs_hopper_and_a_driver_for_cuda_12_3(capability, driver, allowed):
    device = CpuDevice()
    device.capability, device.driver_version = capability, driver
    assert device.has_dependent_launch == allowed
