"""Weights pushed over real NCCL and through CUDA IPC, by a trainer on the server's card."""

import signal
import subprocess
import sys
import uuid

import pytest

from tests.rig.client import Client
from tests.rig.reference import tensors_of, write_checkpoint
from tests.server import serving

# NCCL refuses two ranks on one card, unless it takes them for two machines.
SHARING = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
FLAGS = "--device cuda --max-model-len 256 --max-num-seqs 4 --num-device-blocks 64 --swap-space 0"
FLAGS += " --max-num-batched-tokens 64 --trainer-vllm-version 0.35 --weight-push-timeout 90"
PROMPT = list(range(100, 140))


@pytest.fixture(scope="module")
def trainer(runtime):
    if runtime.device.kind != "cuda":
        pytest.skip("NCCL and CUDA IPC need a card")
    pytest.importorskip("torch")
    from tests.mesh.pushes import trainer

    with pytest.MonkeyPatch.context() as patch:
        for name, value in (SHARING | {"NCCL_HOSTID": "trainer"}).items():
            patch.setenv(name, value)
        yield trainer


@pytest.fixture(scope="module")
def server(trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushes")
    folders = {seed: write_checkpoint(folder / f"seed-{seed}", seed) for seed in (0, 1, 2)}
    with serving(folders[0], *FLAGS.split(), env=SHARING | {"NCCL_HOSTID": "server"}) as running:
        client = Client(running.url)
        client.folders, client.wanted = folders, {}
        for seed, model in folders.items():
            client.do("weights", model=model)
            client.wanted[seed] = served(client)
        assert len({tuple(logprobs) for _, logprobs in client.wanted.values()}) == len(folders)
        yield client
        print(running.log())


def served(client):
    """The weights' digest, and logprobs that an update from their folder must give too."""
    output = client.generate(PROMPT, 8, cache_salt=uuid.uuid4().hex)  # a hit rounds differently
    return output.version, output.logprobs


@pytest.mark.parametrize(
    "protocol",
    ["sglang", "sglang-flat", "vllm", "vllm-0.26", "vllm-0.35", "skyrl", "prime", "shared"],
)
def test_a_push_serves_what_the_folder_does_and_a_nan_changes_nothing(trainer, server, protocol):
    import torch

    server.do("weights", model=server.folders[0])
    spoilt = tensors_of(2) | {
        "model.norm.weight": tensors_of(2)["model.norm.weight"] * float("nan")
    }
    with trainer.Trainer(server.url, protocol, "cuda") as sender:
        sender.push(tensors_of(1))
        assert served(server) == server.wanted[1]
        with pytest.raises(trainer.Refused, match=r"model\.norm\.weight"):
            sender.push(spoilt)
        assert served(server) == server.wanted[1]
        # In the served type, tensors go from the card straight to pinned memory.
        sender.push({name: torch.tensor(one).bfloat16() for name, one in tensors_of(2).items()})
    assert served(server) == server.wanted[2]


@pytest.mark.parametrize("protocol", ["sglang", "vllm-0.35"])
def test_a_trainer_that_dies_in_a_broadcast_leaves_the_old_weights(trainer, server, protocol):
    server.do("weights", model=server.folders[0])
    program = [sys.executable, "-m", trainer.__name__, server.url, server.folders[1], "lost"]
    flags = ["--protocol", protocol, "--device", "cuda", "--die-at", "halfway"]
    assert subprocess.run([*program, *flags], timeout=120).returncode == -signal.SIGKILL
    assert served(server) == server.wanted[0]
    with trainer.Trainer(server.url, protocol, "cuda") as sender:
        sender.push(tensors_of(2))
    assert served(server) == server.wanted[2]


def test_the_trainer_gets_its_shared_memory_back(trainer, server):
    import torch

    with trainer.Trainer(server.url, "shared", "cuda") as sender:
        torch.cuda.ipc_collect()
        before = torch.cuda.memory_allocated()
        sender.push(tensors_of(1))
        torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated() <= before
