"""TRL's client generates and scores, and its async trainer's sender updates rollouts in flight."""

import asyncio

from accelerate import PartialState

from stand_ins import cpu_as_card
from trial import BUDGET, MESSAGES, TEMPERATURE, TOP_K, TOP_P, Trial

trial = Trial()
cpu_as_card()
PartialState()  # for TRL's loggers

from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.generation.weight_transfer import WeightTransferClient
from trl.import_utils import is_vllm_available


def drawn(output):
    [tokens], [values], [ids] = map(output.get, ("completion_ids", "logprobs", "logprob_token_ids"))
    return tokens, [top[i.index(t)] for t, top, i in zip(tokens, values, ids, strict=True)]


def generate(client, count):
    options = {"temperature": TEMPERATURE, "generation_kwargs": {"ignore_eos": True}}
    return drawn(client.generate([trial.prompt], max_tokens=count, **options))


async def main():
    client = VLLMClient(trial.url)
    trial.check("the start", *generate(client, 8))
    trial.check("a chat", *drawn(client.chat([MESSAGES], temperature=TEMPERATURE, max_tokens=8)))

    weights = dict(trial.model.named_parameters())
    shapes = [list(weight.shape) for weight in weights.values()]
    described = {"names": [*weights], "dtype_names": ["float32"] * len(weights), "shapes": shapes}
    sender = WeightTransferClient(AsyncVLLMClient(trial.url), described)
    sender.init_weight_transfer()

    def update():
        sender.pause()
        sender.send_weights((name, weight.data) for name, weight in weights.items())
        sender.resume()

    for what in ("a broadcast", "another broadcast"):
        trial.train()
        rollout = await trial.interrupt(asyncio.to_thread(generate, client, BUDGET), update)
        trial.check_interrupted(what, *rollout, keeps_kv=True)
        trial.check(f"after {what}", *generate(client, 8))
    sender.destroy()

    if is_vllm_available(min_version="0.28.0"):  # or TRL asks for no masks
        assert client.get_server_info()["model_config"]["return_sampling_mask"]
        filters = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
        output = client.generate([trial.prompt], max_tokens=8, return_sampling_mask=True, **filters)
        trial.check_masks("sampling masks", *drawn(output), output["sampling_mask"][0])

    tokens, _ = generate(client, 8)
    scores = client.get_sequence_logprobs([trial.prompt + tokens], [len(trial.prompt)])
    assert {len(set(ids)) for ids in scores["logprob_token_ids"][0]} == {100}
    trial.check("a teacher's scores", tokens, [s for [s] in scores["actual_logprobs"][0]], 1)


asyncio.run(main())
