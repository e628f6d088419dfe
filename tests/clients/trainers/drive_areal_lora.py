"""AReaL's FSDP engine saves adapters, and its SGLang client loads each and drops the last."""

import asyncio
import os
import tempfile

import torch

from stand_ins import LOOPBACK, free_port, leave_out
from trial import TEMPERATURE, Trial

trial = Trial()
leave_out("ray", "wandb", "swanlab", "trackio", "tensorboardX")

from areal.api import FinetuneSpec, ModelRequest, WeightUpdateMeta
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
from areal.engine import fsdp_engine
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.utils import name_resolve

fsdp_engine.gethostip = lambda: LOOPBACK
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR=LOOPBACK)
os.environ.update(MASTER_PORT=str(free_port()), AREAL_LLM_SERVER_ADDRS=trial.address)
NAMES = {"experiment_name": "sluice", "trial_name": "test"}
RANK, ALPHA = 8, 16


async def main(scratch):
    name_resolve.reconfigure(NameResolveConfig(nfs_record_root=scratch))
    rollout = RemoteSGLangEngine(InferenceEngineConfig(backend="sglang:d1", use_lora=True, **NAMES))
    rollout.initialize()
    lora = {"use_lora": True, "lora_rank": RANK, "lora_alpha": ALPHA, "peft_type": "lora"}
    actor = fsdp_engine.FSDPEngine.from_pretrained(trial.folder, attn_impl="sdpa", **lora, **NAMES)
    actor.create_process_group()
    actor.initialize(None, FinetuneSpec(1, 8, 1))
    meta = WeightUpdateMeta.from_disk(
        file_root=scratch, use_lora=True, lora_name="policy", lora_keep_versions=1, **NAMES
    )
    await asyncio.to_thread(actor.connect_engine, rollout, meta)
    options = GenerationHyperparameters(
        max_new_tokens=8, temperature=TEMPERATURE, ignore_eos=True, lora_name="policy"
    )
    for version in (1, 2):
        with torch.no_grad():
            own = {name: one.to_local() for name, one in actor.model.named_parameters()}
        trial.train_adapter(own, ALPHA / RANK)
        rollout.pause()
        await asyncio.to_thread(actor.update_weights, meta.with_version(version))
        actor.set_version(version)
        rollout.set_version(version)
        rollout.resume()
        reply = await rollout.agenerate(ModelRequest(input_ids=trial.prompt, gconfig=options))
        trial.check(f"adapter {version}", reply.output_tokens, reply.output_logprobs)
        assert trial.adapters() == [f"policy-v{version}"]
    rollout.destroy()


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(scratch))
