"""Every protocol pushes weights through a real server of two replicas, each over two ranks."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.mesh.pushes.socket_nccl import build_socket_nccl
from tests.rig.cluster import cluster
from tests.rig.mesh import P
from tests.rig.reference import tensors_of

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]
torch = pytest.importorskip("torch")
from tests.mesh.pushes.trainer import Refused, Trainer  # noqa: E402

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pushes")
    library = build_socket_nccl(folder)
    settings = {"replicas": 2, "tensor_parallel_size": 2, "trainer_vllm_version": "0.35.0"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with cluster(folder, runtime="paddle", **settings) as server:
            server.trainer = lambda protocol: Trainer(server.server.url, protocol, nccl=library)
            yield server


def serves(server, seed):
    """Check that every replica is on a seed's weights, and return their version."""
    version = server.status()["weight_version"]
    server.seeds[version] = seed
    server.do("pause")  # so that the requests queue up, and spread
    streams = [server.start([count, *P[:20]]) for count in range(4)]
    server.do("resume")
    for stream in streams:
        assert [span["version"] for span in server.checked(stream).versions] == [version]
    return version


def test_every_protocol_gives_the_digest_and_the_tokens_of_the_same_folder(server):
    assert server.http.get("/get_world_size").json() == {"world_size": 4}
    digests = {
        s: server.do("weights", model=server.checkpoint(s))["weight_version"] for s in (1, 2)
    }
    replies = {
        "sglang": {"success": True, "message": "Received the bucket."},
        "sglang-flat": {"success": True, "message": "Received the bucket."},
        "vllm": {"message": "Weight update finished"},
        "vllm-0.26": {"message": "Weight update finished"},
        "vllm-0.35": {"message": "Weight update finished"},
        "skyrl": {"results": [None] * 4},
        "prime": {"status": "ok"},
    }
    for count, (protocol, reply) in enumerate(replies.items()):
        seed = 1 + count % 2
        with server.trainer(protocol) as trainer:
            order = sorted(tensors_of(seed), reverse=count > 2)
            assert trainer.push({name: tensors_of(seed)[name] for name in order}) == reply
        assert serves(server, seed) == digests[seed], protocol
    # prime-rl's next run may write folders, though its last has left a group behind.
    assert server.do("/update_weights", weight_dir=server.checkpoint(2)) == {"status": "ok"}
    assert serves(server, 2) == digests[2]


@pytest.mark.parametrize("protocol", ["sglang", "vllm-0.35"])
def test_a_bad_push_changes_nothing_and_the_group_can_try_again(server, protocol):
    server.update(0)
    good = tensors_of(3)
    with server.trainer(protocol) as trainer:
        for wrong, problem in [
            ({"model.nrom.weight": good[NORM]}, "model.nrom.weight"),
            ({NORM: good[NORM][1:]}, f"{NORM}.* shape"),
            ({NORM: good[NORM] * np.float32("nan")}, f"{NORM}.*(NaN|finite)"),
        ]:
            with pytest.raises(Refused, match=f"^400 .*{problem}"):
                trainer.push(wrong | {name: good[name] for name in good if name not in wrong})
            assert server.status()["weight_version"] == "v0"
        assert serves(server, 0) == "v0"
        trainer.push(good, "v3")
    assert serves(server, 3) == "v3"


def test_sglangs_update_commits_only_when_it_is_whole_or_ended(server):
    server.update(0)
    new = {name: torch.from_numpy(values) for name, values in tensors_of(4).items()}
    rest = {name: tensor for name, tensor in new.items() if name != NORM}
    with server.trainer("sglang-flat") as trainer:
        server.do("/pause_generation")
        trainer.send_bucket(rest, "v4")
        with pytest.raises(Refused, match=f"^400 .*{NORM}"):
            trainer.post("/continue_generation")
        server.do("/continue_generation")
        assert serves(server, 0) == "v0"

        trainer.post("/begin_weight_update")
        trainer.send_bucket(new, "v4")
        assert server.status()["weight_version"] == "v0"
        assert trainer.post("/end_weight_update")["success"]
        assert serves(server, 4) == "v4"

        trainer.post("/begin_weight_update", partial=True)
        trainer.send_bucket({NORM: new[NORM]}, "again")
        trainer.post("/end_weight_update")
        assert serves(server, 4) == "again"


def test_calls_that_cannot_be_followed_are_refused_at_once(server):
    place = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 5}
    bucket = {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]], "group_name": "other"}
    prime = {"host": "127.0.0.1", "port": 1, "rank_offset": 0, "inference_world_size": 4}
    for path, body, problem in [
        ("/init_weights_update_group", place | {"world_size": 2}, "has 4 ranks"),
        ("/init_weights_update_group", place | {"master_port": "99999"}, "master_port"),
        ("/init_weights_update_group", place, "must be gloo"),
        ("/init_weight_transfer_engine", {"init_info": place | {"rank_offset": 0}}, "4 ranks"),
        ("/init_broadcaster", prime | {"quantize_in_weight_transfer": True}, "kernels"),
        ("/update_weights_from_distributed", bucket, "Initialise the group"),
        ("/update_weights_from_distributed", bucket | {"shapes": []}, "0 shapes"),
        ("/update_weights_from_distributed", bucket | {"shapes": [[-1]]}, "shapes"),
        ("/update_weights_from_distributed", bucket | {"dtypes": ["object"]}, "unknown dtype"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": [""]}, "for 4 ranks"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": [""] * 4}, "card memory"),
        ("/collective_rpc", {"method": "save_sharded_state"}, "no method"),
    ]:
        reply = server.post(path, **body)
        assert reply.status_code == 400 and problem in reply.text, (path, reply.text)
    assert server.post("/finish_weight_update").status_code == 409
    with server.trainer("sglang"):  # a bucket that cannot be received spoils its group's wire
        bucket["group_name"] = "trainer"
        server.post("/update_weights_from_distributed", **bucket | {"dtypes": ["object"]})
        assert (
            "not in the trainer's" in server.post("/update_weights_from_distributed", **bucket).text
        )


def test_a_trainer_that_is_killed_between_buckets_leaves_the_old_weights_and_the_next_one_works(
    server,
):
    server.update(0)
    program = [sys.executable, "-m", "tests.mesh.pushes.trainer", server.server.url]
    killed = subprocess.run([*program, server.checkpoint(5), "v5", "--die-at", "committing"])
    assert killed.returncode == -signal.SIGKILL
    assert serves(server, 0) == "v0"
    with server.trainer("sglang") as trainer:
        trainer.push(tensors_of(5), "v5")
    assert serves(server, 5) == "v5"
    assert "Traceback" not in server.server.log()
