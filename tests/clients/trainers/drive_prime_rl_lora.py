"""prime-rl's trainer writes adapters, and its orchestrator replaces one in mid-rollout."""

import asyncio
import copy
import tempfile
from functools import partial
from pathlib import Path

from stand_ins import leave_out
from trial import BUDGET, DEVICE, MESSAGES, TEMPERATURE, Trial, largest, report

trial = Trial()

leave_out("torchtitan", "ring_flash_attn", "fla", "vllm", "pynvml")  # kernels, and NCCL
leave_out("modelexpress", "grpc", "prime_sandboxes", "wandb")  # outside services

import torch
import verifiers.v1 as vf
from prime_rl.configs.shared import ClientConfig
from prime_rl.configs.trainer import FileSystemWeightBroadcastConfig, LoRAConfig
from prime_rl.trainer import lora
from prime_rl.transports.weights.filesystem import FileSystemWeightBroadcast
from prime_rl.utils.client import InferencePool, unload_lora_adapter
from prime_rl.utils.utils import get_broadcast_dir, get_step_path
from renderers import DefaultRendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.dialects.chat import ChatDialect

set_up = lora.setup_lora_state
lora.setup_lora_state = lambda config, _: set_up(config, torch.device(DEVICE))


async def generate(client, count):
    extra = {"top_k": -1, "return_token_ids": True, "min_tokens": count}
    sampling = vf.SamplingConfig(
        temperature=TEMPERATURE, max_tokens=count, logprobs=True, extra_body=extra
    )
    body = {"model": "policy", "messages": MESSAGES}
    tokens = (await client.get_response(ChatDialect(), body, sampling, session_id="a")).tokens
    assert (tokens.prompt_ids, len(tokens.completion_ids)) == (trial.prompt, count)
    return tokens.completion_ids, tokens.completion_logprobs


async def main(output):
    config = ClientConfig(base_url=f"{trial.url}/v1")
    pool = InferencePool(config, trial.folder, "renderer", renderer_config=DefaultRendererConfig())
    await pool.wait_for_ready(trial.folder)
    client, settings = TrainClient(pool.train_client), LoRAConfig(rank=8, alpha=16)
    trial.forbidden = [trial.tokenizer.eos_token_id]  # by min_tokens
    trial.join_group()
    lora.apply_lora_to_model(model := copy.deepcopy(trial.model), settings)
    writer = FileSystemWeightBroadcast(output, FileSystemWeightBroadcastConfig(), settings)

    def train(step):
        trial.train_adapter(
            lora.get_lora_state().adapter_state_dict(), settings.alpha / settings.rank
        )
        writer.broadcast_weights(model, step)
        folder = get_step_path(get_broadcast_dir(output), step)
        return partial(pool.update_weights, folder, lora_name="policy", step=step)

    await train(1)()
    trial.check("an adapter", *await generate(client, 8))
    tokens, logprobs = await trial.interrupt(generate(client, BUDGET), train(2))
    old, new = (
        torch.tensor(logprobs) - trial.logprobs(m, tokens) for m in (trial.old, trial.model)
    )
    report("a rollout that began before", f"{len(tokens)} tokens", largest(old), largest(new))
    trial.check("its replacement", *await generate(client, 8))
    await unload_lora_adapter(pool.admin_clients, "policy")
    assert trial.adapters() == []


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
