"""prime-rl's orchestrator keeps rollouts in flight while its trainer writes or broadcasts."""

import asyncio
import copy
import tempfile
from functools import partial
from pathlib import Path

from stand_ins import HAS_CARD, LOOPBACK, cpu_as_card, free_port, leave_out
from trial import BUDGET, MESSAGES, TEMPERATURE, Trial

trial = Trial()
cpu_as_card()

leave_out("torchtitan", "ring_flash_attn", "fla")  # kernels
leave_out("modelexpress", "grpc", "prime_sandboxes", "wandb")  # outside services

import verifiers.v1 as vf
from prime_rl.configs.orchestrator import TrainSamplingConfig
from prime_rl.configs.shared import ClientConfig
from prime_rl.configs.trainer import FileSystemWeightBroadcastConfig, NCCLWeightBroadcastConfig
from prime_rl.transports.weights import nccl, setup_weight_broadcast
from prime_rl.utils.client import InferencePool, init_nccl_broadcast
from prime_rl.utils.utils import get_broadcast_dir, get_step_path
from renderers import DefaultRendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.dialects.chat import ChatDialect

if not HAS_CARD:
    nccl.disable_nccl_p2p_if_unavailable = lambda: None


async def generate(client, count, step):
    # The orchestrator adds the first four, and verifiers the fifth on a conversation's later turns.
    extra = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": str(step)}
    extra |= {"routed_experts_prompt_start": 0, "min_tokens": count}
    sampling = TrainSamplingConfig(
        temperature=TEMPERATURE, max_completion_tokens=count, extra_body=extra
    )
    body = {"model": trial.folder, "messages": MESSAGES}
    sampling = vf.SamplingConfig(**sampling.to_sampling_args())
    tokens = (await client.get_response(ChatDialect(), body, sampling, session_id="a")).tokens
    assert (tokens.prompt_ids, len(tokens.completion_ids)) == (trial.prompt, count)
    return tokens.completion_ids, tokens.completion_logprobs


async def begin_sending(sender, folder, step):
    """Return the trainer's task once it has written STABLE, which the orchestrator waits for."""
    model = copy.deepcopy(trial.model).bfloat16()  # as FSDP gathers it: a tied head is a copy
    model.lm_head = copy.deepcopy(model.lm_head)
    sending = asyncio.ensure_future(asyncio.to_thread(sender.broadcast_weights, model, step))
    while not (folder / "STABLE").exists() and not sending.done():
        await asyncio.sleep(0.01)
    return sending


async def main(output):
    config = ClientConfig(base_url=f"{trial.url}/v1")
    pool = InferencePool(config, trial.folder, "renderer", renderer_config=DefaultRendererConfig())
    await pool.wait_for_ready(trial.folder)
    client = TrainClient(pool.train_client)
    trial.forbidden = [trial.tokenizer.eos_token_id]  # by min_tokens
    trial.check("the start", *await generate(client, 8, 0))
    trial.join_group()

    async def round_of(what, sender, step):
        trial.train()
        folder = get_step_path(get_broadcast_dir(output), step)
        sending = await begin_sending(sender, folder, step)
        updating = partial(pool.update_weights, folder, step=step)
        rollout = await trial.interrupt(generate(client, BUDGET, step - 1), updating)
        await sending
        trial.check_interrupted(what, *rollout, keeps_kv=True)
        trial.check(f"after {what}", *await generate(client, 8, step))

    writer = setup_weight_broadcast(output, FileSystemWeightBroadcastConfig(), None)
    await round_of("a folder", writer, 1)

    config = NCCLWeightBroadcastConfig(host=LOOPBACK, port=free_port())
    sender, _ = await asyncio.gather(
        asyncio.to_thread(setup_weight_broadcast, output, config, None),
        init_nccl_broadcast(pool.admin_clients, config.host, config.port, config.timeout, 1),
    )
    await round_of("a broadcast", sender, 2)
    await round_of("another broadcast", sender, 3)

    tokens, _ = await generate(client, 8, 3)
    trial.forbidden = []
    scores = await pool.score(trial.prompt + tokens)
    trial.check("a teacher's scores", tokens, scores[len(trial.prompt) :], temperature=1)


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
