"""Several prompts and choices, echo and prompt scores, and the routes that speak in tokens."""

import pytest

from sluice.shared.protocol.messages import Output, Refusal
from tests.services.gateway.api.test_replies import EOS, HI_FOX
from tests.services.gateway.api.test_requests import error_of
from tests.services.gateway.stand_in import events, logprob_at


def by_prompt_and_choice(scheduler):
    """Choice n has n + 1 tokens, all its prompt's first."""

    def script(submit):
        scheduler.accept(submit)
        for position in range(length := submit.params.choice + 1):
            finish = "length" if position == length - 1 else None
            scheduler.emit(submit, position, submit.prompt[:1], finish)

    scheduler.script = script


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_numbered_prompt_by_prompt_and_a_prompt_counts_once(gateway, scheduler, stream):
    by_prompt_and_choice(scheduler)
    fields = {"stream": stream, "stream_options": {"include_usage": True}, "return_token_ids": True}
    reply = gateway.complete(prompt=[[70] * 16, [80]], n=2, **fields)
    chunks = list(events(reply.iter_lines()))[:-1] if stream else [reply.json()]
    tokens, finishes = [[], [], [], []], []
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        tokens[choice["index"]] += choice["token_ids"]
        finishes += [choice["index"]] if choice["finish_reason"] else []
    assert (tokens, sorted(finishes)) == ([[70], [70, 70], [80], [80, 80]], [0, 1, 2, 3])
    assert chunks[-1]["usage"] == {
        "prompt_tokens": 17,
        "completion_tokens": 6,
        "total_tokens": 23,
        "prompt_tokens_details": {"cached_tokens": 16},
    }
    seeds = [submit.params.seed for submit in scheduler.submits]
    assert seeds[0] == seeds[1] != seeds[2] == seeds[3]


def test_the_clients_helper_joins_choices_that_begin_out_of_order(gateway, scheduler):
    scheduler.will_say([])
    fields = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    with gateway.openai.chat.completions.stream(**fields, n=3) as stream:
        scheduler.submitted(3)
        for submit in sorted(scheduler.submits, key=lambda submit: -submit.params.choice):
            scheduler.emit(submit, 0, [HI_FOX[0]] * (submit.params.choice + 1), "stop")
        choices = stream.get_final_completion().choices
    found = [(c.index, c.message.role, len(c.logprobs.content)) for c in choices]
    assert found == [(index, "assistant", index + 1) for index in range(3)]
    assert [choice.message.content for choice in choices] == ["", "Hi", "HiHi"]


@pytest.mark.parametrize("stream", [False, True])
def test_one_refused_choice_refuses_the_request_and_aborts_the_rest(gateway, scheduler, stream):
    def script(submit):
        full = Output(refused=[Refusal(submit.request, "queue_full", "Full.")])
        scheduler.send(submit, full if submit.params.choice else Output([submit.request]))

    scheduler.script = script
    error_of(gateway.complete(n=2, stream=stream), 429)
    scheduler.wait_for_abort(scheduler.submitted(1))


@pytest.mark.parametrize("stream", [False, True])
def test_echo_puts_the_scored_prompt_before_the_output(gateway, scheduler, encode, stream):
    scheduler.will_say(encode(" three"))
    prompt = encode("one, two")
    reply = gateway.complete(prompt="one, two", echo=True, logprobs=1, n=2, stream=stream)
    chunks = list(events(reply.iter_lines()))[:-1] if stream else [reply.json()]
    first, second = [choice for chunk in chunks for choice in chunk["choices"]]
    assert (first["text"], first["logprobs"]) == ("one, two three", second["logprobs"])
    logprobs = first["logprobs"]
    assert logprobs["tokens"] == ["one", ",", " two", " three"]
    assert logprobs["token_logprobs"] == [None, -prompt[1], -prompt[2], logprob_at(0)]
    assert logprobs["text_offset"] == [0, 3, 4, 8]
    assert [top and len(top) for top in logprobs["top_logprobs"]] == [None, 2, 2, 2]
    assert [submit.params.prompt_logprobs for submit in scheduler.submits] == [
        1,
        1 if stream else None,
    ]


def test_with_max_tokens_0_nothing_follows_the_prompt(gateway, scheduler):
    scheduler.will_say([EOS], "stop")
    reply = gateway.complete(prompt=HI_FOX, echo=True, max_tokens=0).json()
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("Hi 🦊", "length")
    assert reply["usage"]["completion_tokens"] == 0
    params = scheduler.submitted().params
    assert (params.max_tokens, params.prompt_logprobs) == (1, None)


def test_prompt_logprobs_list_the_prompts_token_first_and_then_the_best(gateway, scheduler):
    [choice] = gateway.complete(prompt=[5, 26843], prompt_logprobs=1).json()["choices"]
    none, position = choice["prompt_logprobs"]
    assert (none, list(position), position["200"]["rank"]) == (None, ["26843", "200"], 1)
    assert position["26843"] == {"logprob": -26843, "rank": 26843, "decoded_token": "Hi"}
    reply = gateway.chat(prompt_logprobs=0).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_tokens_can_be_named_by_their_ids(gateway):
    reply = gateway.complete(logprobs=1, return_tokens_as_token_ids=True).json()
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["token_id:100"]
    assert list(logprobs["top_logprobs"][0]) == ["token_id:200", "token_id:100"]


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({"stop": ","}, "a", ","),
        ({"stop": ",", "include_stop_str_in_output": True}, "a,", ","),
        ({"stop": ",", "min_tokens": 2}, "a, b", ","),
        ({"stop_token_ids": [30]}, "a, b, c", 30),
        ({"stop_token_ids": [30], "include_stop_str_in_output": True}, "a, b, c.", 30),
    ],
)
def test_a_reply_says_what_stopped_it(gateway, scheduler, encode, fields, text, stop_reason):
    scheduler.will_say(encode("a, b, c."), "stop")
    [choice] = gateway.complete(**fields).json()["choices"]
    assert (choice["text"], choice["stop_reason"]) == (text, stop_reason)


def test_tokenize_and_detokenize_are_inverse_and_agree_with_chat(gateway, scheduler):
    post = gateway.http.post
    reply = post("/tokenize", json={"prompt": "Hi 🦊", "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (HI_FOX, 4, 8192)
    assert reply["token_strs"][:2] == ["Hi", "ĠðŁ"]
    assert post("/detokenize", json={"tokens": [1, *HI_FOX]}).json() == {
        "prompt": "<|im_start|>Hi 🦊"
    }
    gateway.chat()
    reply = post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()
    assert reply["tokens"] == scheduler.submitted().prompt
    assert post("/tokenize", json={"prompt": ""}).json()["tokens"] == []


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/generate", {"input_ids": [5], "text": "a"}, "input_ids"),
        ("/generate", {"input_ids": []}, "input_ids"),
        ("/generate", {"input_ids": [5], "image_data": ["a.png"]}, "image_data"),
        ("/generate", {"input_ids": [5], "rid": ["a", "b"]}, "rid"),
        ("/generate", {"input_ids": [5], "sampling_params": {"max_tokens": 5}}, "max_tokens"),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 8192}}, "max_new_tokens"),
        ("/generate", {"text": "a", "sampling_params": {"top_p": 2}}, "sampling_params"),
        ("/inference/v1/generate", {"token_ids": [-1]}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [5], "features": {"a": 1}}, "features"),
    ],
)
def test_a_bad_field_of_a_token_route_gets_400_by_name(gateway, path, body, param):
    assert error_of(gateway.http.post(path, json=body), 400)["param"] == param


def test_generate_takes_sglangs_names_and_keeps_the_stop_token(gateway, scheduler):
    scheduler.will_say([HI_FOX[0], EOS], "stop")
    sampling = {"sampling_seed": 3, "min_new_tokens": 1, "stop": None, "no_stop_trim": True}
    body = {"input_ids": [5, 6, 7], "rid": "mine", "image_data": [], "return_logprob": True}
    body |= {"sampling_params": sampling | {"skip_special_tokens": False}}
    reply = gateway.http.post("/generate", json=body | {"logprob_start_len": 1}).json()
    params = scheduler.submitted().params
    assert (params.seed, params.min_tokens, params.max_tokens) == (3, 1, 128)
    assert params.logprobs_mode == "temperature_logprobs"
    assert (reply["text"], reply["output_ids"]) == ("Hi<|im_end|>", [HI_FOX[0], EOS])
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "stop", "matched": EOS},
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "cached_tokens": 0,
        "weight_version": "v0",
        "weight_versions": [{"start": 0, "end": 2, "version": "v0"}],
        "input_token_logprobs": [[-6, 6, None], [-7, 7, None]],
        "output_token_logprobs": [[logprob_at(0), HI_FOX[0], None], [logprob_at(1), EOS, None]],
    }


def test_generate_gives_a_list_for_a_list_and_streams_all_the_output_so_far(gateway, scheduler):
    by_prompt_and_choice(scheduler)
    replies = gateway.http.post("/generate", json={"input_ids": [[70], [80]]}).json()
    assert [reply["output_ids"] for reply in replies] == [[70], [80]]
    assert replies[0]["meta_info"]["finish_reason"] == {"type": "length", "length": 1}

    scheduler.will_say([100], finish=None)
    with gateway.http.stream("POST", "/generate", json={"text": "a", "stream": True}) as reply:
        stream = events(reply.iter_lines())
        assert next(stream)["meta_info"]["finish_reason"] is None
        scheduler.emit(scheduler.submitted(3), 1, [101], "abort")
        last, done = stream
    assert (last["output_ids"], last["meta_info"]["finish_reason"]["type"]) == ([100, 101], "abort")
    assert done == "[DONE]"


def test_vllms_generate_gives_tokens_spelled_by_id(gateway, scheduler):
    scheduler.will_say([100, EOS], "stop")
    body = {"token_ids": [5, 6], "cache_salt": "a", "request_id": "mine"}
    body["sampling_params"] = {"logprobs": 1, "top_k": -1, "seed": None}
    reply = gateway.http.post("/inference/v1/generate", json=body).json()
    [choice] = reply["choices"]
    assert (reply["request_id"], choice["token_ids"]) == ("mine", [100, EOS])
    entries = [(entry["token"], entry["logprob"]) for entry in choice["logprobs"]["content"]]
    assert entries == [("token_id:100", logprob_at(0)), ("token_id:2", logprob_at(1))]
    submit = scheduler.submitted()
    assert (submit.cache_salt, submit.params.max_tokens) == ("a", 8190)


def test_vllms_route_gives_text_if_asked_and_else_each_logprobs_id(gateway, scheduler, encode):
    scheduler.will_say(tokens := encode("Hi fox"))
    body = {"token_ids": [5], "sampling_params": {"logprobs": 1}}
    plain = gateway.http.post("/inference/v1/generate", json=body).json()
    entries = plain["choices"][0]["logprobs"]["content"]
    assert [entry["token_id"] for entry in entries] == tokens
    assert entries[0]["top_logprobs"][0]["token_id"] == 200
    assert plain["output_mode"] == "tokens" and "text" not in plain["choices"][0]

    body["output_mode"] = "text"
    [choice] = gateway.http.post("/inference/v1/generate", json=body).json()["choices"]
    labels = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert (choice["text"], labels, choice["token_ids"]) == ("Hi fox", ["Hi", " fox"], tokens)


def test_a_whole_completion_has_vllms_fields_as_nulls(gateway):
    [choice] = gateway.complete().json()["choices"]
    assert choice["token_ids"] is choice["prompt_token_ids"] is choice["prompt_logprobs"] is None


def test_the_keys_of_a_bias_that_are_no_ids_are_named(gateway):
    error = error_of(gateway.complete(logit_bias={"5": 1, "cat": 1, "1.5": 1}), 400)
    assert error["param"] == "logit_bias" and "'cat', '1.5'" in error["message"]
