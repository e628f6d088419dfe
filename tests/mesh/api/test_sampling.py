"""Sampling and scoring fields on SmolLM2, against transformers or against their definitions."""

import json
import math

import pytest

from tests.mesh.api.support import (
    EOS,
    ON_THE_CPU,
    SCORES,
    P,
    call,
    check_draws,
    close_to,
    complete,
    post,
)
from tests.server import serving
from tests.services.gateway.stand_in import events
from tests.support import SMOLLM2

STORY = SCORES["prompt"]
GREEDY = [step[0] for step in SCORES["rollout"]]


@pytest.fixture(scope="module")
def server():
    with serving(SMOLLM2, *ON_THE_CPU, "--max-num-batched-tokens", 32) as server:
        yield server


def tokens_of(server, **body):
    return complete(server, **{"prompt": STORY, "max_tokens": 6} | body)["choices"][0]["token_ids"]


def streamed(server, **body):
    reply = call(server, "POST", "/v1/completions", json=body | {"stream": True})
    return [chunk["choices"][0] for chunk in list(events(reply.iter_lines()))[:-1]]


def test_a_list_of_prompts_is_scored_as_transformers_does_and_the_same_twice(server):
    golden = [None, *SCORES["scores_of_1000_to_1199"]]
    for _ in range(2):
        reply = complete(server, prompt=[P, P[:17], P[:1]], echo=True, logprobs=1, max_tokens=0)
        for choice, length in zip(reply["choices"], (200, 17, 1), strict=True):
            logprobs = choice["logprobs"]
            assert logprobs["token_logprobs"] == close_to(golden[:length])
            assert {len(column) for column in logprobs.values()} == {length}
            assert (logprobs["top_logprobs"][0], choice["token_ids"]) == (None, [])


def test_prompt_logprobs_rank_a_greedy_continuation_first(server):
    reply = complete(server, prompt=STORY + GREEDY[:8], prompt_logprobs=2, n=2, max_tokens=1)
    first, second = (choice["prompt_logprobs"] for choice in reply["choices"])
    own = [next(iter(position.values())) for position in first[-8:]]
    assert [entry["logprob"] for entry in own] == close_to([s[1] for s in SCORES["rollout"][:8]])
    assert ({entry["rank"] for entry in own}, first) == ({1}, second)


def test_raw_logprobs_are_the_models_own_whatever_the_sampling(server):
    fields = {"temperature": 0.6, "top_p": 0.8, "logprobs": 0, "n": 16, "seed": 1}
    choices = complete(server, prompt=STORY, max_tokens=3, **fields)["choices"]
    check_draws([(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices], "raw")


def test_generate_gives_logprobs_after_temperature_and_before_top_p(server):
    sampling = {"temperature": 0.6, "top_p": 0.8, "n": 16, "sampling_seed": 1, "max_new_tokens": 3}
    replies = post(
        server, "/generate", input_ids=STORY, sampling_params=sampling, return_logprob=True
    )
    entries = [reply["meta_info"]["output_token_logprobs"] for reply in replies]
    check_draws([([e[1] for e in each], [e[0] for e in each]) for each in entries], "temperature")


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-8}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_the_narrowest_sampling_is_greedy_and_its_alternatives_are_finite(server, fields):
    reply = call(server, "POST", "/v1/completions", json={"prompt": STORY, "logprobs": 5} | fields)
    [choice] = json.loads(reply.text, parse_constant=pytest.fail)["choices"]
    assert choice["logprobs"]["token_logprobs"] == close_to([s[1] for s in SCORES["rollout"][:16]])
    for top in choice["logprobs"]["top_logprobs"]:
        assert len(top) == 5 and all(map(math.isfinite, top.values()))


def test_a_top_k_past_the_vocabulary_is_no_filter(server):
    assert tokens_of(server, seed=3, top_k=49153) == tokens_of(server, seed=3)


def test_eight_seeded_choices_differ_repeat_and_each_end_once(server):
    body = {"prompt": STORY, "n": 8, "seed": 7, "stop": [".", ","], "max_tokens": 24}
    choices = complete(server, **body)["choices"]
    assert len({choice["text"] for choice in choices}) == 8
    assert len({len(choice["token_ids"]) for choice in choices}) > 2
    deltas = streamed(server, **body)
    for choice in choices:
        own = [delta for delta in deltas if delta["index"] == choice["index"]]
        assert "".join(delta["text"] for delta in own) == choice["text"]
        assert [d["finish_reason"] for d in own if d["finish_reason"]] == [choice["finish_reason"]]


def test_a_stop_string_across_tokens_is_never_sent_and_held_text_is_flushed(server):
    body = {"prompt": "one, two, three,", "temperature": 0, "stop": ["ur, fi"]}
    for max_tokens, text, finish in ((8, " fo", "stop"), (2, " four,", "length")):
        deltas = streamed(server, **body, max_tokens=max_tokens)
        assert ("".join(d["text"] for d in deltas), deltas[-1]["finish_reason"]) == (text, finish)


def test_a_character_of_several_tokens_is_streamed_whole(server):
    body = {"prompt": "Say", "guided_choice": ["Hi 🦊"], "temperature": 0, "logprobs": 0}
    assert "".join(delta["text"] for delta in streamed(server, **body)) == "Hi 🦊"


def test_the_repetition_penalty_is_that_of_transformers(server):
    golden = SCORES["with_repetition_penalty_1.5"]
    assert tokens_of(server, temperature=0, repetition_penalty=1.5, max_tokens=24) == golden
    assert golden != GREEDY[:24]


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1), (-1, 2)])
def test_presence_and_frequency_penalties_count_the_output_alone(server, presence, frequency):
    fields = {"presence_penalty": presence, "frequency_penalty": frequency, "temperature": 0}
    fields |= {"logprobs": 20, "return_tokens_as_token_ids": True, "max_tokens": 12}
    [choice] = complete(server, prompt="The cat sat. The dog sat. The", **fields)["choices"]
    tokens, tops = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    for at, top in enumerate(tops):
        counts = {token: tokens[:at].count(token) for token in top}
        penalized = {t: top[t] - presence * (n > 0) - frequency * n for t, n in counts.items()}
        assert tokens[at] == max(penalized, key=penalized.get)
    assert tokens != [max(top, key=top.get) for top in tops]


def test_a_bias_forces_or_bans_a_token_and_min_tokens_holds_eos_back(server):
    assert tokens_of(server, logit_bias={"1000": 100}) == [1000] * 6
    assert tokens_of(server, temperature=0, logit_bias={GREEDY[0]: -100})[0] != GREEDY[0]
    assert tokens_of(server, logit_bias={EOS: 100}) == [EOS]
    assert tokens_of(server, logit_bias={EOS: 100}, min_tokens=3).index(EOS) == 3
    assert tokens_of(server, logit_bias={EOS: 100}, ignore_eos=True) == [EOS] * 6
    assert tokens_of(server, temperature=0, stop_token_ids=[GREEDY[2]]) == GREEDY[:3]


def test_chat_with_no_limit_runs_to_eos(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [choice] = post(server, "/v1/chat/completions", messages=messages, temperature=0)["choices"]
    assert "Paris" in choice["message"]["content"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
