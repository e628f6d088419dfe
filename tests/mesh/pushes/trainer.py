"""A trainer that pushes weights to a server, in any of the protocols.

    python -m tests.mesh.pushes.trainer URL CHECKPOINT VERSION [--protocol P] [--die-at STAGE]

As a program it joins, pushes a checkpoint's tensors and exits, with 1 if the server refused.
`--die-at` has it kill itself at a stage, and `--stall-at` stop itself there.
"""

import argparse
import base64
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file

from tests.mesh.pushes import senders

STAGES = ("joining", "joined", "announced", "halfway", "sent", "committing")
PROTOCOLS = ("sglang", "sglang-flat", "shared", "vllm", "vllm-0.26", "vllm-0.35", "prime", "skyrl")


class Refused(Exception):
    """The server's error."""


class Trainer:
    """`at_stage` is called with each of STAGES that a push comes to."""

    def __init__(self, url, protocol="sglang", device="cpu", nccl="libnccl.so.2", **options):
        self.http = httpx.Client(base_url=url, timeout=600, trust_env=False)
        self.protocol, self.device, self.nccl = protocol, device, nccl
        self.bucket_bytes = options.get("bucket_bytes", 50_000)
        self.at_stage = options.get("at_stage", lambda stage: None)
        self.sender, self.calls = None, ThreadPoolExecutor()

    def __enter__(self):
        self.ranks = self.http.get("/get_world_size").raise_for_status().json()["world_size"]
        if self.protocol != "shared":
            self._join(self.ranks + 1)
        self.at_stage("joined")
        return self

    def __exit__(self, *_):
        if self.sender:
            self.sender.close()
        self.calls.shutdown(wait=False)
        self.http.close()

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        if reply.status_code != 200:
            raise Refused(f"{reply.status_code} {reply.text}")
        return reply.json()

    def push(self, tensors, version=None):
        """Push arrays or tensors, by name. Return the last reply."""
        tensors = {name: torch.as_tensor(one, device=self.device) for name, one in tensors.items()}
        if self.protocol == "prime":
            stream = senders.prime_stream(self._buckets(tensors))
            return self._during(stream, "/update_weights", weight_dir="/nowhere/step_1")
        if self.protocol.startswith(("vllm", "skyrl")):
            return self._push_as_vllm(tensors, version)
        *buckets, last = self._buckets(tensors)
        for bucket in buckets:
            self.send_bucket(bucket, version)
        self.at_stage("committing")
        return self.send_bucket(last, version)

    def send_bucket(self, tensors, version=None):
        """Send one of SGLang's buckets."""
        body = {"weight_version": version}
        if self.protocol != "sglang":
            body["load_format"] = "flattened_bucket"
        if self.protocol == "shared":
            bucket = senders.flattened_bucket(tensors)
            pickles = (ForkingPickler.dumps(bucket) for _ in range(self.ranks))
            body["serialized_named_tensors"] = [base64.b64encode(one).decode() for one in pickles]
            return self.post("/update_weights_from_tensor", **body)
        body |= described(tensors, "dtypes") | {"group_name": "trainer"}
        values = tensors.values()
        wire = values if self.protocol == "sglang" else [senders.flattened(values)]
        return self._during(wire, "/update_weights_from_distributed", **body)

    def _join(self, size):
        is_sglang = self.protocol.startswith("sglang")
        sender = senders.TorchSender() if is_sglang else senders.NcclSender(self.nccl, self.device)
        info = {"master_address": senders.HOST, "master_port": sender.port}
        info |= {"rank_offset": 1, "world_size": size}
        options = {"backend": "nccl" if self.device == "cuda" else "gloo"} if is_sglang else {}
        if is_sglang:
            path, body = "/init_weights_update_group", info | options | {"group_name": "trainer"}
            body["master_port"] = str(sender.port)
        elif self.protocol == "prime":
            path, body = "/init_broadcaster", {"host": senders.HOST, "port": sender.port}
            body |= {"rank_offset": 0, "inference_world_size": size - 1, "timeout": 1200}
        else:
            path, body = "/init_weight_transfer_engine", {"init_info": info}
            if self.protocol == "vllm-0.35":
                info |= {"packed": True, "packed_buffer_size_bytes": self.bucket_bytes}
        reply = self.calls.submit(self.post, path, **body)
        self.at_stage("joining")
        sender.meet(size, **options)
        self.sender = sender
        reply.result()

    def _push_as_vllm(self, tensors, version):
        info, wire = described(tensors, "dtype_names"), tensors.values()
        if self.protocol == "vllm-0.35":
            wire = senders.packed_split(wire, self.bucket_bytes)
        elif self.protocol != "vllm":
            info |= {"packed": True, "packed_buffer_size_bytes": self.bucket_bytes}
            wire = senders.packed_whole(wire, self.bucket_bytes)
        if self.protocol == "skyrl":
            path, arguments = "/collective_rpc", {"update_info": info}
            self.post(path, method="skyrl_start_weight_update")
            self._during(wire, path, method="update_weights_nccl", kwargs=arguments)
            self.at_stage("committing")
            return self.post(path, method="skyrl_finish_weight_update")
        self.post("/start_weight_update")
        self._during(wire, "/update_weights", update_info=info)
        self.at_stage("committing")
        return self.post("/finish_weight_update", weight_version=version)

    def _during(self, broadcasts, path, **body):
        """Broadcast while a call is open."""
        reply = self.calls.submit(self.post, path, **body)
        self.at_stage("announced")
        for count, tensor in enumerate(broadcasts):
            if count == 1:
                self.at_stage("halfway")
            self.sender.broadcast(tensor)
        self.at_stage("sent")
        return reply.result()

    def _buckets(self, tensors):
        buckets = [{}]
        for name, tensor in tensors.items():
            if sum(one.nbytes for one in buckets[-1].values()) >= self.bucket_bytes:
                buckets.append({})
            buckets[-1][name] = tensor
        return buckets


def described(tensors, dtypes_field):
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()]
    shapes = [list(tensor.shape) for tensor in tensors.values()]
    return {"names": list(tensors), dtypes_field: dtypes, "shapes": shapes}


def read_tensors(folder, device="cpu"):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: one for file in files for name, one in load_file(file, device).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "checkpoint", "version"):
        parser.add_argument(name)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="sglang")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--nccl", default="libnccl.so.2")
    parser.add_argument("--bucket-bytes", type=int, default=50_000)
    parser.add_argument("--die-at", choices=STAGES)
    parser.add_argument("--stall-at", choices=STAGES)
    given = parser.parse_args()
    signals = {given.die_at: signal.SIGKILL, given.stall_at: signal.SIGSTOP}

    def at_stage(stage):
        if stage in signals:
            os.kill(os.getpid(), signals.pop(stage))

    options = {"bucket_bytes": given.bucket_bytes, "at_stage": at_stage}
    try:
        with Trainer(given.url, given.protocol, given.device, given.nccl, **options) as trainer:
            trainer.push(read_tensors(given.checkpoint, given.device), given.version)
    except Refused as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
