"""AReaL's FSDP engine updates its SGLang client's server: twice by broadcast, then from disk."""

import asyncio
import os
import tempfile
from functools import partial

import torch

from stand_ins import LOOPBACK, free_port, leave_out
from trial import BUDGET, TEMPERATURE, Trial

trial = Trial()
leave_out("ray", "wandb", "swanlab", "trackio", "tensorboardX")

from areal.api import FinetuneSpec, ModelAllocation, ModelRequest, WeightUpdateMeta
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
from areal.engine import fsdp_engine
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.utils import name_resolve

fsdp_engine.gethostip = lambda: LOOPBACK
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR=LOOPBACK)
os.environ.update(MASTER_PORT=str(free_port()), AREAL_LLM_SERVER_ADDRS=trial.address)
NAMES = {"experiment_name": "sluice", "trial_name": "test"}


async def generate(rollout, count):
    options = GenerationHyperparameters(
        max_new_tokens=count, temperature=TEMPERATURE, ignore_eos=True
    )
    reply = await rollout.agenerate(ModelRequest(input_ids=trial.prompt, gconfig=options))
    assert (len(reply.output_tokens), reply.stop_reason) == (count, "length")
    return reply.output_tokens, reply.output_logprobs


def update(actor, rollout, meta):
    """What AReaL's trainer does after each step."""
    version = actor.get_version() + 1
    rollout.pause()
    actor.update_weights(meta.with_version(version))
    actor.set_version(version)
    rollout.set_version(version)
    rollout.resume()


async def main(scratch):
    name_resolve.reconfigure(NameResolveConfig(nfs_record_root=scratch))
    rollout = RemoteSGLangEngine(InferenceEngineConfig(backend="sglang:d1", **NAMES))
    rollout.initialize()
    actor = fsdp_engine.FSDPEngine.from_pretrained(trial.folder, attn_impl="sdpa", **NAMES)
    actor.create_process_group()
    actor.initialize(None, FinetuneSpec(1, 8, 1))
    trial.check("the start", *await generate(rollout, 8))

    broadcast = WeightUpdateMeta.from_fsdp_xccl(ModelAllocation.from_str("sglang:d1"))
    in_buckets = WeightUpdateMeta.from_fsdp_xccl(broadcast.gen_allocation, 64)
    disk = WeightUpdateMeta.from_disk(file_root=scratch, **NAMES)
    for what, meta in {"a broadcast": broadcast, "buckets": in_buckets, "a folder": disk}.items():
        await asyncio.to_thread(actor.connect_engine, rollout, meta)
        trial.train()
        with torch.no_grad():
            for name, weight in actor.model.named_parameters():
                weight.to_local().copy_(trial.model.get_parameter(name))
        updating = partial(update, actor, rollout, meta)
        trial.check_interrupted(what, *await trial.interrupt(generate(rollout, BUDGET), updating))
        tokens, logprobs = await generate(rollout, 8)
        trial.check(f"after {what}", tokens, logprobs)

    mask = torch.tensor([[0] * len(trial.prompt) + [1] * len(tokens)])
    trajectory = {"input_ids": torch.tensor([trial.prompt + tokens]), "loss_mask": mask}
    [scores] = rollout.compute_logp([trajectory])
    trial.check("a teacher's scores", tokens, scores[mask == 1].tolist(), temperature=1)
    rollout.destroy()


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(scratch))
