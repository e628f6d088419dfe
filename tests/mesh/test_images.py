"""Images through a real server: every API, bad pictures beside good ones, and a failover."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sluice import LLM, SamplingParams
from sluice.services.gateway.http import limits
from tests.record import ended_request, states
from tests.rig.cluster import cluster
from tests.support import wait_for
from tests.tiny_models import OUTPUT_TOKENS
from tests.vision_models import (
    IMAGE,
    PARTS,
    chat_of,
    data_url,
    draw_picture,
    file_of,
    vision_golden,
    write_vision_model,
)

GOLDEN = vision_golden("qwen3_vl")
FILES = [file_of(part) for part in PARTS if not isinstance(part, str)]
URLS, BASE64 = [data_url(f) for f in FILES], [base64.b64encode(f).decode() for f in FILES]
GREEDY = {"temperature": 0, "ignore_eos": True}
# As a template leaves it, with one token for each image.
SHORT = [
    t
    for t, last in zip(GOLDEN["prompt"], [0, *GOLDEN["prompt"]], strict=False)
    if not t == last == IMAGE
]
BYTES = {str(token): 100 for token in range(100, 120)}  # a logit_bias that makes the output text


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    with cluster(root, write_vision_model("qwen3_vl", root / "model")) as site:
        yield site
        site.wait_until_idle()
        assert "Traceback" not in site.server.log()


def chat(site, messages, tokens=OUTPUT_TOKENS, **fields):
    fields |= {"max_tokens": tokens, "return_token_ids": True, "logprobs": True}
    return site.post("/v1/chat/completions", messages=messages, **GREEDY | fields)


def outputs(reply):
    assert reply.status_code == 200, reply.text
    return [
        (choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]])
        for choice in reply.json()["choices"]
    ]


def with_images(image, text):
    images = iter(range(2))
    return [text(part) if isinstance(part, str) else image(next(images)) for part in PARTS]


def test_chat_gives_transformers_answer_and_caches_the_images(site):
    reply = chat(site, chat_of(), n=2)
    first, second = outputs(reply)
    assert first == second and first[0] == GOLDEN["output_ids"]
    assert first[1] == pytest.approx(GOLDEN["output_logprobs"], abs=1e-3)
    assert reply.json()["usage"]["prompt_tokens"] == len(GOLDEN["prompt"])
    entry = ended_request(site, reply.json()["id"])
    assert entry["image_tokens"] == GOLDEN["prompt"].count(IMAGE) and "loading" in states(entry)
    turns = [*chat_of(), {"role": "assistant", "content": "a"}, *chat_of(PARTS[1:2])]
    usage = chat(site, turns).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > len(GOLDEN["prompt"]) - 16
    assert site.do("/tokenize", messages=chat_of())["tokens"] == GOLDEN["prompt"]


def test_responses_and_messages_answer_as_chat_does(site):
    asked = GREEDY | {"logit_bias": BYTES}
    text = chat(site, chat_of(), **asked).json()["choices"][0]["message"]["content"]
    assert len(text) == OUTPUT_TOKENS

    parts = with_images(
        lambda n: {"type": "input_image", "image_url": URLS[n], "detail": "auto"},
        lambda text: {"type": "input_text", "text": text},
    )
    asked_of_responses = asked | {"max_output_tokens": OUTPUT_TOKENS}
    turn = [{"role": "user", "content": parts}]
    response = site.do("/v1/responses", input=turn, **asked_of_responses)
    assert response["output"][0]["content"][0]["text"] == text
    later = site.do(
        "/v1/responses", input="Why?", previous_response_id=response["id"], **asked_of_responses
    )
    turns = [
        *chat_of(),
        {"role": "assistant", "content": text},
        {"role": "user", "content": "Why?"},
    ]
    expected = chat(site, turns, **asked).json()["choices"][0]["message"]["content"]
    assert later["output"][0]["content"][0]["text"] == expected

    blocks = with_images(
        lambda n: {"type": "image", "source": {"type": "base64", "data": BASE64[n]}},
        lambda text: {"type": "text", "text": text},
    )
    turn = [{"role": "user", "content": blocks}]
    message = site.do("/v1/messages", messages=turn, max_tokens=OUTPUT_TOKENS, **asked)
    assert message["content"][0]["text"] == text
    count = site.do("/v1/messages/count_tokens", messages=turn)["input_tokens"]
    assert count == len(GOLDEN["prompt"])
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    turn = [{"role": "user", "content": [result]}]
    assert site.do("/v1/messages/count_tokens", messages=turn)["input_tokens"] == count


def test_token_routes_take_prompts_with_one_token_an_image_or_with_all(site):
    params = GREEDY | {"max_new_tokens": OUTPUT_TOKENS}
    prompts, images = [SHORT, [5, 6], GOLDEN["prompt"]], [URLS, None, BASE64]
    replies = site.do("/generate", input_ids=prompts, image_data=images, sampling_params=params)
    assert replies[0]["output_ids"] == replies[2]["output_ids"] == GOLDEN["output_ids"]
    parts = [{"type": "image_url", "url": url} for url in URLS]
    params = GREEDY | {"max_tokens": OUTPUT_TOKENS}
    for prompt in (SHORT, GOLDEN["prompt"]):
        body = {"token_ids": prompt, "content_parts": parts, "sampling_params": params}
        [choice] = site.do("/inference/v1/generate", **body)["choices"]
        assert choice["token_ids"] == GOLDEN["output_ids"]
    for prompt, images, words in [
        (SHORT, URLS[:1], "2 times"),
        (GOLDEN["prompt"], URLS[::-1], "in a row"),
        ([SHORT, SHORT], [URLS], "an entry for each prompt"),
    ]:
        reply = site.post("/generate", input_ids=prompt, image_data=images)
        assert reply.status_code == 400 and words in reply.text


def test_a_typed_image_token_stays_text(site):
    tokens = site.do("/tokenize", messages=chat_of(["<image>", *PARTS]))["tokens"]
    assert tokens.count(IMAGE) == GOLDEN["prompt"].count(IMAGE)
    assert len(tokens) == len(GOLDEN["prompt"]) + len("<image>")


def test_bad_images_get_400_and_leave_other_requests_alone(site):
    def said(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]

    expected, many = outputs(chat(site, chat_of(), 200)), chat_of([draw_picture(50, 50)] * 15)
    with ThreadPoolExecutor(1) as threads:
        beside = threads.submit(chat, site, chat_of(), 200, cache_salt="new")
        for messages, fields, code in [
            (said(data_url(FILES[0][:999])), {}, "invalid_image"),
            (said({"detail": "low"}), {}, "invalid_image"),
            (said(data_url(bytes(limits.MAX_IMAGE_BYTES + 1))), {}, "invalid_image"),
            (many, {}, "context_length_exceeded"),
            (chat_of(), {"truncate_prompt_tokens": 20}, "unsupported_parameter"),
            (chat_of(), {"mm_processor_kwargs": {"max_pixels": 9}}, "unsupported_parameter"),
        ]:
            reply = chat(site, messages, **fields)
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, code), reply.text
        assert outputs(beside.result()) == expected


def test_a_photograph_may_make_a_body_larger_than_text_may(site):
    noise = np.random.RandomState(0).randint(0, 256, (1500, 1500, 3), np.uint8)
    url = data_url(file_of(noise, compress_level=0))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert len(json.dumps(messages)) > limits.MAX_BODY_BYTES
    assert outputs(chat(site, messages, 1))


def test_a_stream_fails_over_with_its_images(site):
    [(expected, _)] = outputs(chat(site, chat_of(), 300))
    body = GREEDY | {"messages": chat_of(), "max_tokens": 300, "cache_salt": "failover"}
    body, tokens = body | {"stream": True, "return_token_ids": True}, []

    def stream():
        with site.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                tokens.extend(json.loads(line[6:])["choices"][0].get("token_ids") or [])

    site.do("pause", mode="keep")
    with ThreadPoolExecutor(1) as threads:
        streaming = threads.submit(stream)
        wait_for(lambda: site.replica()["waiting"], "the request")
        with site.resumed_until(lambda: len(tokens) >= 5):
            assert len(tokens) < 300
            site.part("0", "scheduler").kill()  # and with it go the cache and the loaded images
        streaming.result(120)
    assert tokens == expected


def test_the_library_sends_a_chats_images_to_two_ranks(tmp_path):
    folder, golden = write_vision_model("gemma4-large", tmp_path), vision_golden("gemma4-large")
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, **GREEDY)
    with LLM(folder, tensor_parallel_size=2, num_device_blocks=160, swap_space=0) as llm:
        [_, result] = llm.chat([chat_of(["Hello"]), chat_of()], params, use_tqdm=False)
    assert result.prompt_token_ids == golden["prompt"]
    assert result.outputs[0].token_ids == golden["output_ids"]
