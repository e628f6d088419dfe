"""Replay data over HTTP, from a prefill and a decode replica of a tiny mixture of experts."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.replay import PROMPT, assert_as_transformers
from tests.rig.cluster import cluster
from tests.rig.mesh import store_files
from tests.services.gateway.stand_in import events
from tests.support import kill, wait_for
from tests.tiny_models import VOCAB

NAME, LAYERS, CHOSEN, DEVICE_BLOCKS = "deepseek_v32", 3, 3, 32
VLLM, SGLANG = "/inference/v1/generate", "/generate"
GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"temperature": 0.9, "ignore_eos": True, "top_k": 100, "top_p": 0.97}
FLAGS = {"enable_return_routed_experts": True, "return_sampling_mask": True}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    settings = {"prefill_replicas": 1, "kv_store": folder / "store", "kv_transfer_timeout": 600}
    settings |= {"num_device_blocks": DEVICE_BLOCKS, "swap_space": 0.02, "deterministic": True}
    settings |= {"chat_template": "{{ messages[0].content }}"}
    settings |= {"logprobs_mode": "processed_logprobs"}
    with cluster(folder, tiny_model(NAME), **settings, **FLAGS) as server:
        yield server
        assert "Traceback" not in server.server.log()


def npy(text):
    return np.load(io.BytesIO(base64.b64decode(text, validate=True)), allow_pickle=False)


def int32s(text):
    return np.frombuffer(base64.b64decode(text, validate=True), np.int32)


def streamed(server, path, **body):
    with server.http.stream("POST", path, json=body | {"stream": True}) as reply:
        return list(events(reply.raise_for_status().iter_lines()))[:-1]


def sglang_experts(server, salt, tokens=12, start=0):
    """Check a greedy generation's experts against transformers', and return its meta_info."""
    reply = server.do(
        SGLANG,
        input_ids=PROMPT,
        sampling_params=GREEDY | {"max_new_tokens": tokens},
        return_routed_experts=True,
        routed_experts_start_len=start,
        cache_salt=salt,
    )
    meta = reply["meta_info"]
    experts = int32s(meta["routed_experts"]).reshape(-1, LAYERS, CHOSEN)
    assert_as_transformers(NAME, reply["output_ids"], experts, meta["routed_experts_start_len"])
    return meta


def test_routed_experts_follow_a_handoff_and_every_tier(server):
    assert sglang_experts(server, "tiers")["cached_tokens"] == 0
    wait_for(lambda: server.handoffs("direct"), "the handoff to be counted")
    assert sglang_experts(server, "tiers", start=3)["cached_tokens"] == 80
    wait_for(lambda: len(store_files(server.folder / "store")) >= 5, "the store")
    for tiers in (["device"], ["device", "host"]):
        server.wait_until_idle()
        server.do("cache/clear", tiers=tiers)
        server.generate(range(3, 16 * DEVICE_BLOCKS - 2), 2)  # overwrites every block
        server.wait_until_idle()
        assert sglang_experts(server, "tiers")["cached_tokens"] == 80
    assert sglang_experts(server, "tiers", start=-1)["routed_experts_start_len"] == 82
    sglang_experts(server, "tiers", tokens=0)


def test_vllms_routes_return_routed_experts_unasked(server):
    body = GREEDY | {"max_tokens": 12, "return_token_ids": True, "routed_experts_prompt_start": 4}
    text = " ".join(f"w{token}" for token in PROMPT)
    choices = server.do("/v1/completions", prompt=PROMPT, n=6, **body)["choices"]
    choices += server.do(
        "/v1/chat/completions", messages=[{"role": "user", "content": text}], **body
    )["choices"]
    choices += server.do(VLLM, token_ids=PROMPT, sampling_params=body)["choices"]
    for choice in choices:
        experts = npy(choice["routed_experts"])
        assert experts.dtype == np.uint8
        assert_as_transformers(NAME, choice["token_ids"], experts, 4)
    *_, last = streamed(server, VLLM, token_ids=PROMPT, sampling_params=body)
    assert last["choices"][0]["routed_experts"] == choices[0]["routed_experts"]
    [skyrl] = server.do("/skyrl/v1/generate", token_ids=PROMPT, sampling_params=body)["choices"]
    data = base64.b64encode(experts.tobytes()).decode()
    fields = {"data": data, "shape": [90, 3, 3], "start": 4, "dtype": "uint8"}
    assert skyrl["routed_experts"] == fields

    stop = f"w{choices[0]['token_ids'][4]}"
    [cut] = server.do("/v1/completions", prompt=PROMPT, stop=stop, **body)["choices"]
    assert len(cut["token_ids"]) <= 5
    assert_as_transformers(NAME, cut["token_ids"], npy(cut["routed_experts"]), 4)


@pytest.mark.parametrize("top_p", [0.5, 1])  # lists of ids, and bitmaps
def test_every_peer_gets_the_same_masks_whole_or_streamed(server, top_p):
    params = SAMPLED | {"top_p": top_p, "seed": 3, "max_tokens": 9, "logprobs": 128}
    [choice] = server.do(VLLM, token_ids=PROMPT, sampling_params=params)["choices"]
    masks, positions = choice["sampling_mask"], choice["logprobs"]["content"]
    assert len(masks) == 9 and (top_p < 1 or {*map(len, masks)} == {100})
    for mask, position in zip(masks, positions, strict=True):
        assert len(top := position["top_logprobs"]) == 128
        assert mask == sorted(one["token_id"] for one in top if one["logprob"] > -9999)
    chunks = streamed(server, VLLM, token_ids=PROMPT, sampling_params=params)
    assert [mask for chunk in chunks for mask in chunk["choices"][0]["sampling_mask"]] == masks

    logprobs = pytest.approx([position["logprob"] for position in positions], abs=1e-5)
    params = SAMPLED | {"top_p": top_p, "sampling_seed": 3, "max_new_tokens": 9}
    sglang = {"input_ids": PROMPT, "sampling_params": params, "return_sampling_mask": True}
    for reply in (server.do(SGLANG, **sglang), streamed(server, SGLANG, **sglang)[-1]):
        meta = reply["meta_info"]
        assert meta["output_token_sampling_mask"] == masks
        assert meta["output_token_sampling_logprobs"] == logprobs
        assert meta["output_token_sampling_mask_length"] == 9
    params = params | {"custom_params": {"return_top_p_token_ids": True}}
    slime = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True}
    for reply in (server.do(SGLANG, **slime), streamed(server, SGLANG, **slime)[-1]):
        meta = reply["meta_info"]
        ids, offsets = int32s(meta["top_p_token_ids"]), int32s(meta["top_p_token_offsets"])
        assert [part.tolist() for part in np.split(ids, offsets)] == [[], *masks, []]
        assert [entry[0] for entry in meta["output_token_logprobs"]] == logprobs


def test_a_prompt_is_scored_with_100_logprobs_as_it_would_be_sampled(server):
    body = {"max_tokens": 1, "temperature": 1, "return_tokens_as_token_ids": True}
    [drawn] = server.do("/v1/completions", prompt=PROMPT[:-1], logprobs=100, **body)["choices"]
    [scored] = server.do("/v1/completions", prompt=PROMPT, prompt_logprobs=100, **body)["choices"]
    assert all(len(position) in (100, 101) for position in scored["prompt_logprobs"][1:])
    last = scored["prompt_logprobs"][-1].items()
    best = {f"token_id:{token}": one["logprob"] for token, one in last if one["rank"] <= 100}
    assert len(best) == 100 and best.items() <= drawn["logprobs"]["top_logprobs"][0].items()


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (VLLM, {"n": 1024, "max_tokens": 400}, f"{VOCAB} ids of a sampling mask"),
        (VLLM, {"routed_experts_prompt_start": 3}, "is 3, past the prompt's 2 tokens"),
        (SGLANG, {"custom_params": {"other": 1}}, "and not other"),
    ],
)
def test_what_cannot_be_returned_is_refused(server, path, body, message):
    prompt = {"token_ids" if path == VLLM else "input_ids": [5, 6]}
    reply = server.post(path, sampling_params=body, **prompt)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_a_killed_replica_changes_no_mask_or_expert(server):
    params = SAMPLED | {"seed": 1, "max_tokens": 300}
    body = {"token_ids": PROMPT, "sampling_params": params}
    [right] = server.do(VLLM, **body, cache_salt="first")["choices"]

    class Stream:
        """What `in_mid_stream` watches."""

        def __init__(self):
            self.tokens, self.masks, self.experts = [], [], None

        def read(self):
            with server.http.stream("POST", VLLM, json=body | {"stream": True}) as reply:
                for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                    [choice] = json.loads(line[6:])["choices"]
                    self.masks += choice["sampling_mask"]
                    self.tokens += choice["token_ids"]
                    self.experts = choice.get("routed_experts")

    server.do("pause")
    with ThreadPoolExecutor(1) as threads:
        stream = Stream()
        stream.ended = threads.submit(stream.read)
        with server.in_mid_stream(stream) as replica:
            kill(server.part(replica, "scheduler"))
            assert len(stream.tokens) < 300
        stream.ended.result()
    assert (stream.masks, stream.experts) == (right["sampling_mask"], right["routed_experts"])
