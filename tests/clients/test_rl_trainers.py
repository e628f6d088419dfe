"""Trainers' own code against a real server, with SmolLM2, and with transformers as the oracle.

    TRAINERS=FOLDER pytest -s tests/clients/test_rl_trainers.py

The server needs the extra `[trainers]`. Each test names the folders of $TRAINERS from which its
trainer is imported, and skips without them. The trainer runs in the `venv` there, or else in this
environment. With a card, both sides share it and use NCCL. With none, they use gloo, or a library
that answers NCCL's calls over sockets.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mesh.pushes.socket_nccl import build_socket_nccl
from tests.server import serving

pytestmark = [pytest.mark.card, pytest.mark.timeout(3600)]

DRIVERS = Path(__file__).with_name("trainers")
FLAGS = "--dtype float32 --max-model-len 4096 --num-device-blocks 512"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


@pytest.fixture
def drive(request, tmp_path):
    """Gives the function that runs a driver, with these folders, against a server of its own."""
    if "TRAINERS" not in os.environ:
        pytest.skip("TRAINERS names no folder of trainers")
    root = Path(os.environ["TRAINERS"]).resolve()

    def drive(driver, packages, flags=FLAGS, arguments="", model=None):
        paths = [root / package for package in packages.split()]
        if missing := [path for path in paths if not path.exists()]:
            pytest.skip(f"{missing[0]} is not installed")
        if not (python := root / "venv" / "bin" / "python").exists():
            python, paths = sys.executable, [*paths, os.environ.get("PYTHONPATH", "")]
        # NCCL lets two ranks share a card only if it takes them for two machines.
        ours = ON_LOOPBACK | {"NCCL_HOSTID": "server"}
        theirs = os.environ | ON_LOOPBACK | OFFLINE | {"NCCL_HOSTID": "trainer"}
        theirs["PYTHONPATH"] = os.pathsep.join(map(str, [DRIVERS, *paths]))
        if request.getfixturevalue("runtime").device.kind == "cpu":
            ours["LD_LIBRARY_PATH"] = tmp_path
            theirs["VLLM_NCCL_SO_PATH"] = str(build_socket_nccl(tmp_path))
        model = model or os.environ.get("TRAINED_MODEL")
        model = model or request.getfixturevalue("smollm2_folder")
        flags += " --logprobs-mode processed_logprobs"
        with serving(model, *flags.split(), env=ours) as server:
            command = [python, DRIVERS / driver, server.url, model, *arguments.split()]
            trainer = subprocess.Popen(command, env=theirs, cwd=tmp_path, start_new_session=True)
            try:
                assert trainer.wait() == 0
            finally:
                with contextlib.suppress(ProcessLookupError):  # slime's router may be left
                    os.killpg(trainer.pid, signal.SIGKILL)

    return drive


def test_areal(drive):
    drive("drive_areal.py", "areal")


def test_slime(drive):
    drive("drive_slime.py", "slime")


def test_skyrl(drive):
    drive("drive_skyrl.py", "skyrl vllm-0.26")


def test_prime_rl(drive):
    drive("drive_prime_rl.py", "prime-rl vllm-0.26")


@pytest.mark.parametrize("trainer", ["areal", "prime-rl"])
def test_an_adapter_is_loaded_and_replaced(drive, trainer):
    drive(f"drive_{trainer.replace('-', '_')}_lora.py", trainer, f"{FLAGS} --enable-lora")


def test_routed_experts(drive, tiny_model):
    flags = "--dtype float32 --num-device-blocks 64 --enable-return-routed-experts"
    drive("drive_routes.py", "areal slime skyrl", flags, model=tiny_model("qwen3_moe"))


@pytest.mark.parametrize("vllm", ["0.26", "0.35"])
def test_trls_clients(drive, vllm):
    flags = f"{FLAGS} --return-sampling-mask --trainer-vllm-version {vllm}"
    drive("drive_trl.py", f"trl vllm-{vllm}", flags)


@pytest.mark.parametrize("vllm", ["0.26", "0.35"])
def test_the_grpo_example(drive, request, vllm):
    """GRPO_FLAGS goes to the example: by default, 30 steps on a card, and 3 small ones without."""
    on_cpu = request.getfixturevalue("runtime").device.kind == "cpu"
    arguments = os.environ.get("GRPO_FLAGS", "--steps 3 --batch-size 8" if on_cpu else "")
    drive("drive_grpo.py", f"trl vllm-{vllm}", "--num-device-blocks 2048", arguments)
