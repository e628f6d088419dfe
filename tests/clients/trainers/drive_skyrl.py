"""SkyRL's dispatcher pauses an external server, and its FSDP worker broadcasts by vLLM 0.26."""

import asyncio
import types
from concurrent.futures import ThreadPoolExecutor

from stand_ins import cpu_as_card, leave_out, ray_in_threads
from trial import BUDGET, TEMPERATURE, Trial

trial = Trial()
ray_in_threads()
leave_out("vllm_router", "flash_attn")

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
from skyrl.backends.skyrl_train.inference_servers.setup import build_new_inference_client
from skyrl.backends.skyrl_train.workers.fsdp import fsdp_worker
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.config import SkyRLTrainConfig

cpu_as_card()
config = SkyRLTrainConfig.from_cli_overrides(
    [
        f"trainer.policy.model.path={trial.folder}",
        "trainer.placement.colocate_all=false",
        "generator.inference_engine.run_engines_locally=false",
        f"generator.inference_engine.external_proxy_url={trial.url}",
        f"generator.sampling_params.temperature={TEMPERATURE}",
    ]
)
engine_config = config.generator.inference_engine


def new_client():
    return build_new_inference_client(config, trial.tokenizer)[0]


async def generate(client, count):
    sampling = get_vllm_sampling_params(config.generator.sampling_params)
    sampling |= {"max_tokens": count, "ignore_eos": True}
    batch = {"prompt_token_ids": [trial.prompt], "sampling_params": sampling, "session_ids": ["a"]}
    output = await client.generate(batch)
    await client.finish_session("a")
    assert output["stop_reasons"] == ["length"]
    return output["response_ids"][0], output["response_logprobs"][0]


def policy_worker():
    """SkyRL's worker around a whole model, without the Ray actor and the sharding of its start."""
    worker = object.__new__(fsdp_worker.FSDPPolicyWorkerBase)
    worker.cfg, worker._is_lora, worker._is_multimodal_lm_only = config.trainer, False, False
    worker.model = types.SimpleNamespace(model=trial.model)
    return worker


async def main():
    client, worker = new_client(), policy_worker()
    trial.check("the start", *await generate(client, 8))
    trial.join_group()
    async with new_client() as copy:  # Ray gives each actor a copy
        await worker.init_weight_sync_state(copy, engine_config)

    async def broadcast():
        async with copy:
            await worker.broadcast_to_inference_engines(copy, engine_config)

    dispatch = WorkerDispatch(config, None, inference_engine_client=client)
    dispatch._broadcast_to_inference_engines = lambda *_, **__: in_thread(broadcast())
    for what, is_async in {"a broadcast": False, "an async broadcast": True}.items():
        # The synchronous trainer also resets running requests, so they lose their KV.
        config.trainer.fully_async.enabled = is_async
        trial.train()
        rollout = await trial.interrupt(generate(client, BUDGET), dispatch.save_weights_for_sampler)
        trial.check_interrupted(what, *rollout, keeps_kv=is_async)
        trial.check(f"after {what}", *await generate(client, 8))
    await client.teardown()


def in_thread(coroutine):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, coroutine).result()


asyncio.run(main())
