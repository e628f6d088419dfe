"""What a client gets back, given exact tokens."""

import importlib.metadata
import re

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from tests.services.gateway.stand_in import MODEL, events, logprob_at
from tests.support import wait_for

HI_FOX = [26843, 15107, 116, 228]
EOS = 2
USER = [{"role": "user", "content": "Hi"}]


def test_a_completion_has_its_text_finish_reason_and_usage(gateway, scheduler, encode):
    scheduler.will_say(encode(" Paris, of course"))
    reply = gateway.openai.completions.create(model=MODEL, prompt=list(range(1000, 1020)))
    assert (reply.object, reply.model) == ("text_completion", MODEL)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (
        " Paris, of course",
        "length",
    )
    assert reply.choices[0].logprobs is None
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (20, 4, 24)
    assert usage.prompt_tokens_details.cached_tokens == 16


def test_a_chat_reply_counts_its_eos_but_does_not_show_it(gateway, scheduler):
    scheduler.will_say([*HI_FOX, EOS], "stop")
    reply = gateway.openai.chat.completions.create(
        model=MODEL, messages=USER, extra_body={"skip_special_tokens": False}
    )
    choice = reply.choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", "Hi 🦊")
    assert (reply.object, choice.finish_reason) == ("chat.completion", "stop")
    assert reply.usage.completion_tokens == 5


def test_a_chat_stream_has_one_role_one_finish_and_then_usage(gateway, scheduler):
    scheduler.will_say([*HI_FOX, EOS], "stop")
    *chunks, last = gateway.openai.chat.completions.create(
        model=MODEL, messages=USER, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    rest = [None] * (len(choices) - 1)
    assert "".join(choice.delta.content for choice in choices) == "Hi 🦊"
    assert [choice.delta.role for choice in choices] == ["assistant", *rest]
    assert [choice.finish_reason for choice in choices] == [*rest, "stop"]
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert (last.choices, last.usage.completion_tokens) == ([], 5)


def test_each_token_gets_a_chunk_of_whole_characters_and_none_comes_before(gateway, scheduler):
    scheduler.will_say([])
    with gateway.stream() as stream:
        texts = []
        for position, token in enumerate(HI_FOX):
            finish = "length" if position == 3 else None
            scheduler.emit(scheduler.submitted(), position, [token], finish)
            texts.append(next(stream)["choices"][0]["text"])
        assert texts == ["Hi", " ", "", "🦊"]
        assert list(stream) == ["[DONE]"]


def test_an_output_cut_inside_a_character_ends_with_a_replacement(gateway, scheduler):
    scheduler.will_say(HI_FOX[:3])
    assert gateway.complete().json()["choices"][0]["text"] == "Hi \ufffd"


def test_continuous_usage_is_in_every_chunk(gateway, scheduler):
    scheduler.will_say([100, 101], finish=None, per_delta=2)
    options = {"include_usage": True, "continuous_usage_stats": True}
    with gateway.stream(stream_options=options) as stream:
        assert next(stream)["usage"]["completion_tokens"] == 2


def test_chat_logprobs_give_true_bytes_and_the_alternatives(gateway, scheduler):
    scheduler.will_say(HI_FOX)
    reply = gateway.openai.chat.completions.create(
        model=MODEL, messages=USER, logprobs=True, top_logprobs=2
    )
    content = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content) == "Hi 🦊".encode()
    assert [entry.logprob for entry in content] == [logprob_at(at) for at in range(4)]
    assert [other.logprob for other in content[3].top_logprobs] == [-1, -2]
    assert (content[0].token, content[3].token) == ("Hi", "bytes:\\x8a")


@pytest.mark.parametrize("count", [0, 3])
def test_completion_logprobs_list_the_chosen_token_beside_the_best(
    gateway, scheduler, encode, count
):
    scheduler.will_say(encode("one, two"))
    reply = gateway.openai.completions.create(model=MODEL, prompt="a", logprobs=count)
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens == ["one", ",", " two"]
    assert logprobs.text_offset == [0, 3, 4]
    assert logprobs.token_logprobs == [logprob_at(at) for at in range(3)]
    assert len(logprobs.top_logprobs[2]) == count + 1
    assert logprobs.top_logprobs[2][" two"] == logprob_at(2)


def test_token_ids_are_returned_where_vllm_puts_them(gateway, scheduler):
    scheduler.will_say(HI_FOX)
    choice = gateway.complete(return_token_ids=True).json()["choices"][0]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([5, 6], HI_FOX)
    *chunks, _ = events(gateway.chat(return_token_ids=True, stream=True).iter_lines())
    assert chunks[0]["prompt_token_ids"] == scheduler.submitted(2).prompt
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == HI_FOX


@pytest.mark.parametrize(("skip", "text"), [(True, "Hi"), (False, "<|im_start|>Hi")])
def test_special_tokens_are_shown_only_on_request(gateway, scheduler, skip, text):
    scheduler.will_say([1, HI_FOX[0]])
    assert gateway.complete(skip_special_tokens=skip).json()["choices"][0]["text"] == text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("per_delta", [1, 2, 100])
def test_a_stop_string_ends_everything_at_the_token_that_completes_it(
    gateway, scheduler, encode, stream, per_delta
):
    tokens = encode(" four, five, six, seven")
    scheduler.will_say(tokens, finish=None, per_delta=per_delta)
    reply = gateway.complete(
        stop=["ur, fi"],
        logprobs=1,
        return_token_ids=True,
        stream=stream,
        stream_options={"include_usage": True},
    )
    chunks = list(events(reply.iter_lines()))[:-1] if stream else [reply.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert "".join(choice["text"] for choice in choices) == " fo"
    assert [token for choice in choices for token in choice["token_ids"]] == tokens[:3]
    assert sum(len(choice["logprobs"]["top_logprobs"]) for choice in choices) == 3
    assert (choices[-1]["finish_reason"], chunks[-1]["usage"]["completion_tokens"]) == ("stop", 3)
    scheduler.wait_for_abort(scheduler.submitted())


def test_a_stop_string_in_the_last_token_wins_over_length(gateway, scheduler, encode):
    scheduler.will_say(encode(" four, five"))
    choice = gateway.complete(stop="ur, fi").json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (" fo", "stop")


def test_text_held_back_for_a_stop_string_is_flushed_on_length(gateway, scheduler, encode):
    scheduler.will_say(encode(" four,"))
    with gateway.stream(stop=["ur, fi"]) as stream:
        *chunks, _ = stream
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " four,"
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_says_which_weights_made_each_token(gateway, scheduler, stream):
    def script(submit):
        scheduler.accept(submit)
        scheduler.emit(submit, 0, [100, 101], version="old")
        scheduler.emit(submit, 2, [102], version="new")
        scheduler.emit(submit, 3, [103], version="new")
        scheduler.emit(submit, 4, [], "abort", version="unused")

    scheduler.script = script
    reply = gateway.chat(stream=stream)
    last = list(events(reply.iter_lines()))[-2] if stream else reply.json()
    spans = [{"start": 0, "version": "old"}, {"start": 2, "version": "new"}]
    assert (last["weight_version"], last["choices"][0]["weight_versions"]) == ("new", spans)


def test_each_chunk_has_its_own_choice_text_and_weights(gateway, scheduler, encode):
    scheduler.script = scheduler.accept
    with gateway.stream(n=2, stream_options={"include_usage": True}) as stream:
        scheduler.submitted(2)
        submits = sorted(scheduler.submits, key=lambda submit: submit.params.choice)
        said = [(" one", "a"), (" two", "a"), ('"', "a"), ("\n", 'b"'), (" five", 'b"')]
        for position, (text, version) in enumerate(said):
            for index, submit in enumerate(submits):
                scheduler.emit(submit, position, encode(text), version=version)
                chunk = next(stream)
                choice = {"index": index, "text": text, "finish_reason": None, "logprobs": None}
                assert (chunk["choices"], chunk["weight_version"]) == ([choice], version)
        for submit in submits:
            scheduler.emit(submit, len(said), [], "abort")
        *_, last, _ = stream
    assert last["usage"]["completion_tokens"] == 2 * len(said)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [[], HI_FOX])
def test_an_aborted_request_gets_200_with_what_it_has(gateway, scheduler, stream, tokens):
    scheduler.script = lambda submit: scheduler.emit(submit, 0, tokens, "abort")
    reply = gateway.complete(stream=stream, logprobs=0, return_token_ids=True).raise_for_status()
    body = next(events(reply.iter_lines())) if stream else reply.json()
    [choice] = body["choices"]
    assert (choice["finish_reason"], choice["token_ids"]) == ("abort", tokens)
    assert len(choice["logprobs"]["token_logprobs"]) == len(tokens)
    assert body["weight_version"] == "v0"


def test_the_model_is_listed_with_its_context(gateway):
    [model] = gateway.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 8192)
    assert gateway.openai.models.retrieve(MODEL) == model
    assert gateway.http.get("/v1/models/").json() == gateway.http.get("/v1/models").json()


def test_the_version_is_vllms_with_the_installed_one_beside_it(gateway):
    version = importlib.metadata.version("sluice-llm")
    assert gateway.http.get("/version").json() == {"version": "0.35.0", "sluice_version": version}


def test_metrics_follow_the_status_of_the_replica(gateway, scheduler):
    status = scheduler.status
    status.load.running, status.load.waiting, status.stats.used_blocks = 3, 4, 256
    status.stats.preemptions, status.stats.gpu_time, status.stats.starved_time = 5, 6.5, 0.5
    status.stats.drafts_run, status.stats.drafts_kept = 8, 7
    status.stats.steps, status.stats.step_tokens = 9, 90

    def samples():
        families = text_string_to_metric_families(gateway.http.get("/metrics").text)
        return [s for family in families for s in family.samples if s.labels == labels]

    labels = {"model_name": MODEL, "replica": "0"}
    wait_for(lambda: samples()[-1].value, "the new status")
    assert {sample.name: sample.value for sample in samples()} == {
        "vllm:num_requests_running": 3,
        "vllm:num_requests_waiting": 4,
        "vllm:kv_cache_usage_perc": 0.25,
        "sluice:host_cache_blocks": 0,
        "sluice:replica_ready": 1,
        "vllm:num_preemptions_total": 5,
        "sluice:cache_lost_blocks_total": 0,
        "sluice:non_finite_logits_total": 0,
        "vllm:spec_decode_num_draft_tokens_total": 8,
        "vllm:spec_decode_num_accepted_tokens_total": 7,
        "sluice:gpu_busy_seconds_total": 6.5,
        "sluice:gpu_starved_seconds_total": 0.5,
        "vllm:iteration_tokens_total_count": 9,
        "vllm:iteration_tokens_total_sum": 90,
    }
    [pool] = re.findall(r"(?m)^vllm:cache_config_info\{.*", gateway.http.get("/metrics").text)
    assert 'kv_cache_size_tokens="16384"' in pool
    # A whole context takes 512 blocks of the full group, and 4 times 128 of the windowed ones.
    usual = status.capacity
    status.capacity = replace(usual, window_groups=4, window=127 * 16 + 1)
    try:
        wait_for(lambda: 'size_tokens="8192"' in gateway.http.get("/metrics").text, "the windows")
    finally:
        status.capacity = usual


def test_a_whole_chat_reply_has_vllms_fields_as_nulls(gateway):
    reply = gateway.chat().json()
    assert reply["prompt_logprobs"] is reply["prompt_token_ids"] is None
    assert reply["choices"][0]["token_ids"] is None


@pytest.mark.parametrize("content", [None, "", [], "Well."])
def test_an_assistants_refusal_reaches_the_prompt(gateway, scheduler, tokenizer, content):
    gateway.chat(messages=[{"role": "assistant", "content": content, "refusal": "I cannot."}])
    prompt = tokenizer.vocabulary.decode(scheduler.submitted().prompt)
    assert ("assistant\nWell.\nI cannot." if content else "assistant\nI cannot.") in prompt
