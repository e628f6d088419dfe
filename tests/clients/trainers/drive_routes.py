"""AReaL's, slime's and SkyRL's readers of routed experts get those of transformers' router."""

import asyncio
import sys
import types

import requests
import torch
from transformers import AutoModelForCausalLM

from stand_ins import leave_out, stay_on_loopback

stay_on_loopback()
leave_out("ray")

from areal.api import ModelRequest
from areal.api.cli_args import GenerationHyperparameters
from areal.engine.sglang_remote import SGLangBackend
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
    RemoteInferenceClient,
)
from slime.utils.types import Sample

url, folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
layers, top_k = model.config.num_hidden_layers, model.config.num_experts_per_tok
PROMPT = list(range(5, 45))  # the second client finds it cached


@torch.no_grad()
def check(what, tokens, routes):
    logits = model(torch.tensor([PROMPT + tokens[:-1]]), output_router_logits=True).router_logits
    theirs = torch.stack([layer.topk(top_k).indices for layer in logits], 1)
    sparse = [hasattr(layer.mlp, "experts") for layer in model.model.layers]
    ours = torch.tensor(routes.tolist()).view(-1, layers, top_k)[:, sparse]
    assert ours.sort().values.equal(theirs.sort().values), what
    print(f"CHECKED {what}: the experts of {len(ours)} tokens are transformers'")


async def skyrl():
    async with RemoteInferenceClient(url, [url], 1, folder, True) as client:
        batch = {"prompt_token_ids": [PROMPT], "sampling_params": {"max_tokens": 8}}
        return await client.generate(batch)


request = ModelRequest(input_ids=PROMPT, gconfig=GenerationHyperparameters(max_new_tokens=8))
request.metadata["return_routed_experts"] = True
call = SGLangBackend().build_generation_request(request, with_lora=False, version=0)
reply = requests.post(url + call.endpoint, json=call.payload).json()
parsed = SGLangBackend().parse_generation_response(reply)
check("AReaL", parsed.output_tokens, parsed.routed_experts)

sample = Sample(tokens=[*PROMPT])
sample.append_response_tokens(
    types.SimpleNamespace(num_layers=layers, moe_router_topk=top_k),
    tokens=parsed.output_tokens,
    log_probs=parsed.output_logprobs,
    meta_info=reply["meta_info"],
)
check("slime", parsed.output_tokens, sample.rollout_routed_experts)

output = asyncio.run(skyrl())
check("SkyRL", output["response_ids"][0], output["rollout_expert_indices"][0])
