"""slime finds an external engine, puts its router in front, aborts rollouts and broadcasts."""

import argparse
import asyncio
import dataclasses
import itertools
import os
import tempfile
import types

import torch

from stand_ins import HAS_CARD, LOOPBACK, ThreadActor, leave_out, ray_in_threads
from trial import BUDGET, TEMPERATURE, TOP_K, TOP_P, Trial

trial = Trial()
ray_in_threads()
leave_out("megatron", "sglang", "wandb")
os.environ["SLIME_HOST_IP"] = LOOPBACK

import megatron.core.transformer.transformer_layer as transformer_layer
import ray
from megatron.core import mpu

transformer_layer.get_transformer_layer_offset = lambda config: 0
mpu.get_expert_model_parallel_world_size.return_value = 1
for group in ("data_parallel", "tensor_model_parallel", "pipeline_model_parallel"):
    getattr(mpu, f"get_{group}_rank").return_value = 0

from slime.backends.megatron_utils.update_weight.update_weight_from_distributed import (
    UpdateWeightFromDistributed,
)
from slime.backends.sglang_utils import external, sglang_engine
from slime.backends.sglang_utils.arguments import add_sglang_arguments
from slime.ray.rollout import _start_router
from slime.ray.utils import Lock
from slime.rollout import sglang_rollout
from slime.utils import accelerator, http_utils
from slime.utils.arguments import get_slime_extra_args_provider
from slime.utils.distributed_utils import init_gloo_group
from slime.utils.types import Sample

# slime takes only the names of SGLang's settings from it.
CHECKED = ["enable_memory_saver", "enable_return_routed_experts", "dtype"]
sglang_engine.ServerArgs = dataclasses.make_dataclass(
    "ServerArgs", sglang_engine._EXTERNAL_ENGINE_SKIP_CHECK_FIELDS + CHECKED
)
if not HAS_CARD:
    accelerator.weight_update_backend = lambda: "gloo"
    accelerator.resolve_visible_device_id = int


def arguments():
    """slime's defaults, and those of Megatron's and SGLang's flags that it reads."""
    parser = add_sglang_arguments(get_slime_extra_args_provider()(argparse.ArgumentParser()))
    flags = f"""--hf-checkpoint {trial.folder} --rollout-external-engine-addrs {trial.address}
        --rollout-batch-size 1 --rollout-temperature {TEMPERATURE} --partial-rollout
        --rollout-max-response-len {BUDGET} --router-prometheus-host {LOOPBACK}"""
    args, config = parser.parse_args(flags.split()), trial.model.config
    vars(args).update(sglang_dp_size=1, sglang_pp_size=1, sglang_ep_size=1, seed=0, fp16=False)
    vars(args).update(rollout_external=True, offload_rollout=False, num_experts=None)
    vars(args).update(vocab_size=config.vocab_size, hidden_size=config.hidden_size)
    vars(args).update(num_attention_heads=config.num_attention_heads, kv_channels=config.head_dim)
    vars(args).update(num_query_groups=config.num_key_value_heads, q_lora_rank=None)
    return args


def megatron_parameters():
    """The model as Megatron holds it: fused, and in bf16."""
    model, groups = trial.model.model, trial.model.config.num_key_value_heads
    tensors = {"embedding.word_embeddings.weight": model.embed_tokens.weight}
    for index, layer in enumerate(model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [getattr(attention, f"{x}_proj").weight.unflatten(0, (groups, -1)) for x in "qkv"]
        named = {
            "self_attention.linear_proj.weight": attention.o_proj.weight,
            "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
            "self_attention.linear_qkv.weight": torch.cat(qkv, 1).flatten(0, 1),
            "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
            "mlp.linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "mlp.linear_fc2.weight": mlp.down_proj.weight,
        }
        tensors |= {f"decoder.layers.{index}.{name}": tensor for name, tensor in named.items()}
    tensors["decoder.final_layernorm.weight"] = model.norm.weight
    for name, tensor in tensors.items():
        parameter = tensor.detach().bfloat16()
        parameter.tensor_model_parallel = False
        yield f"module.{name}", parameter


async def generate(args, sample, **options):
    sampling = sglang_rollout.GenerateState(args).sampling_params | {"ignore_eos": True}
    sample = await sglang_rollout.generate(args, sample, sampling | options)
    return sample.tokens[len(trial.prompt) :], sample.rollout_log_probs


async def main(scratch):
    args = arguments()
    external.apply_external_engine_info_to_args(args)
    servers, starts = external.start_external_rollout_servers(args, start_router=_start_router)
    ray.get(starts)
    server = servers["default"]
    [engine] = engines = server.engines
    assert engine.health_generate.remote().result()
    http_utils.init_http_client(args)

    def fresh():
        return generate(args, Sample(tokens=[*trial.prompt]), max_new_tokens=8)

    trial.check("the start", *await fresh())

    trial.join_group()
    init_gloo_group()
    model = types.SimpleNamespace(named_parameters=megatron_parameters, named_buffers=list)
    model.config = None
    updater = UpdateWeightFromDistributed(
        args, [model], None, model_name="llamaconfig", quantization_config=None
    )

    def broadcast():
        updater.connect_rollout_engines(engines, ThreadActor(Lock), server.engine_gpu_counts)
        updater.update_weights()

    def in_buckets():
        args.update_weight_buffer_size = 2**26
        broadcast()  # which first destroys the group, as after a colocated step
        updater.disconnect_rollout_engines()

    def from_disk():
        from slime.ray.actor_group import RayTrainGroup

        trial.model.save_pretrained(scratch)
        group = types.SimpleNamespace(args=args)
        manager = types.SimpleNamespace(get_updatable_engines_and_lock=lambda: [engines])
        group._rollout_manager = ThreadActor(lambda: manager)
        RayTrainGroup._reload_rollout_weights_from_disk(group, scratch, "3")

    async def abort():
        await sglang_rollout.abort(args, 0)
        sglang_rollout.GenerateState(args).reset()

    updates = {"a broadcast": broadcast, "buckets": in_buckets, "a folder": from_disk}
    for version, (what, update) in enumerate(updates.items(), 1):
        trial.train()
        sample = Sample(tokens=[*trial.prompt])
        await trial.interrupt(generate(args, sample), abort)
        assert sample.status == Sample.Status.ABORTED
        await asyncio.to_thread(update)
        trial.check_interrupted(what, *await generate(args, sample))
        assert (sample.status, sample.response_length) == (Sample.Status.TRUNCATED, BUDGET)
        assert sample.weight_versions[1:] == [engine.get_weight_version.remote().result()]
        assert sample.weight_versions[1:] == [str(version)]
        trial.check(f"after {what}", *await fresh())

    # The published router drops `custom_params`. slime's image has a build of its own.
    args.sglang_router_ip, args.sglang_router_port = trial.address.split(":")
    args.rollout_top_p, args.rollout_top_k = TOP_P, TOP_K
    sglang_rollout.GenerateState(args).__init__(args)
    sample = Sample(tokens=[*trial.prompt])
    drawn = await generate(args, sample, max_new_tokens=8)
    ids, offsets = sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets
    masks = [ids[start:end].tolist() for start, end in itertools.pairwise(offsets)]
    trial.check_masks("top-p replay", *drawn, masks)


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(f"{scratch}/weights"))
