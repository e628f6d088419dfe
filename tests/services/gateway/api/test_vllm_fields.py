"""vLLM's token rules and logprobs by id, and its server-wide switches for replies."""

import pytest

from sluice.shared.protocol.messages import Delta, Output, ThinkingBudget
from tests.services.gateway.api.test_requests import error_of
from tests.services.gateway.stand_in import Scheduler, events, running_gateway
from tests.support import running_redis

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if opens %}<think>\n{% elif closes %}<think></think>{% endif %}{% endif %}"
)
SETTINGS = {
    "chat_template": TEMPLATE,
    "return_tokens_as_token_ids": True,
    "enable_force_include_usage": True,
    "enable_request_id_headers": True,
}


@pytest.fixture(scope="module")
def mesh(smollm2_folder):
    with (
        running_redis() as url,
        Scheduler(url) as scheduler,
        running_gateway(smollm2_folder, url, **SETTINGS) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        yield gateway, scheduler


@pytest.fixture
def markers(encode):
    return tuple(encode("<think>")), tuple(encode("</think>"))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/inference/v1/generate", {"token_ids": [5]}),
        ("/generate", {"input_ids": [5]}),
    ],
)
def test_each_choice_gets_the_rules(gateway, scheduler, encode, markers, path, body):
    words = ["  unforgivable sin", "\n", "<|im_end|>"]
    fields = {"n": 2, "allowed_token_ids": [9, 7, 9], "bad_words": words}
    fields["thinking_token_budget"] = 4
    given = fields if path.startswith("/v1") else {"sampling_params": fields}
    assert gateway.http.post(path, json=body | given).status_code == 200
    forms = ["unforgivable sin", " unforgivable sin", "\n", "<|im_end|>", " <|im_end|>"]
    for rules in (scheduler.submitted(n).params.rules for n in (1, 2)):
        assert sorted(rules.allowed) == [7, 9]
        assert set(rules.banned) == {tuple(encode(form)) for form in forms}
        assert rules.thinking == ThinkingBudget(4, *markers)


def test_fields_that_ask_for_nothing_make_no_rules(gateway, scheduler):
    gateway.complete(allowed_token_ids=None, bad_words=[], thinking_token_budget=-1)
    gateway.chat(thinking_token_budget=4, chat_template_kwargs={"closes": True})
    assert [submit.params.rules for submit in scheduler.submits] == [None, None]


def test_reasoning_in_a_prompt_counts_against_the_budget(gateway, scheduler, markers):
    start, end = markers
    prompts = [[5, *start, 7, 7], [*start, *[7] * 9], [*start, 7, *end, 5]]
    gateway.complete(prompt=prompts, thinking_token_budget=4)
    gateway.chat(thinking_token_budget=4, chat_template_kwargs={"opens": True})
    gateway.chat(thinking_token_budget=4, messages=[{"role": "user", "content": "<think>\nHi"}])
    left = [(2, ()), (0, ()), (4, start), (3, ()), (4, start)]
    budgets = [submit.params.rules.thinking for submit in scheduler.submits]
    assert budgets == [ThinkingBudget(tokens, opening, end) for tokens, opening in left]


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("allowed_token_ids", {"allowed_token_ids": []}),
        ("allowed_token_ids", {"allowed_token_ids": [49152]}),
        ("allowed_token_ids", {"allowed_token_ids": [-1]}),
        ("allowed_token_ids", {"allowed_token_ids": [*range(1025)]}),
        ("bad_words", {"bad_words": [""]}),
        ("bad_words", {"bad_words": ["a"] * 129}),
        ("bad_words", {"bad_words": ["1" * 1000, "2" * 1000, "3" * 1000]}),
        ("bad_words", {"bad_words": ["<|im_end|>"], "allowed_token_ids": [2]}),
        ("n", {"bad_words": ["1" * 1000], "n": 1024, "prompt": [[5]] * 4}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
        ("thinking_token_budget", {"thinking_token_budget": True}),
        ("logprob_token_ids", {"logprob_token_ids": [5]}),
        ("logprob_token_ids", {"logprob_token_ids": [49152], "logprobs": 0}),
        ("logprob_token_ids", {"logprob_token_ids": [*range(257)], "logprobs": 0}),
        ("logprob_token_ids", {"logprob_token_ids": [5], "logprobs": 0, "max_tokens": 0}),
    ],
)
def test_a_bad_value_gets_400_by_name(gateway, scheduler, field, fields):
    assert error_of(gateway.complete(**fields), 400)["param"] == field
    assert not scheduler.submits


def test_logprobs_by_id_take_the_place_of_the_top_ones(gateway, scheduler):
    def script(submit):
        listed = [(100, -1.0), *((token, -2.0) for token in submit.params.logprob_ids)]
        scheduler.accept(submit)
        delta = Delta(submit.request, 0, [100], [-1.0], [listed], 0, "length")
        scheduler.send(submit, Output(deltas=[delta]))

    scheduler.script = script
    asked = {"logprob_token_ids": [9, 7, 9], "return_tokens_as_token_ids": True}
    expected = {"token_id:100": -1.0, "token_id:9": -2.0, "token_id:7": -2.0}
    [choice] = gateway.complete(logprobs=1, **asked).json()["choices"]
    assert choice["logprobs"]["top_logprobs"] == [expected]
    by_ids = {"token_ids": [5], "sampling_params": {"logprob_token_ids": [9, 7]}}
    for reply in (
        gateway.chat(logprobs=True, top_logprobs=1, **asked),
        gateway.http.post("/inference/v1/generate", json=by_ids),
    ):
        [entry] = reply.json()["choices"][0]["logprobs"]["content"]
        assert {top["token"]: top["logprob"] for top in entry["top_logprobs"]} == expected
    assert {submit.params.top_logprobs for submit in scheduler.submits} == {0}


def test_a_dead_end_is_the_clients_error(gateway, scheduler):
    def script(submit):
        scheduler.accept(submit)
        delta = Delta(submit.request, 0, [], [], None, 0, "error", "None.", code="no_token_allowed")
        scheduler.send(submit, Output(deltas=[delta]))

    scheduler.script = script
    assert error_of(gateway.complete(), 400)["code"] == "no_token_allowed"


def test_the_server_may_spell_tokens_as_ids_and_put_usage_in_every_chunk(gateway, tokenizer):
    *chunks, _ = events(gateway.complete(logprobs=0, stream=True).iter_lines())
    assert chunks[0]["choices"][0]["logprobs"]["tokens"] == ["token_id:100"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 1]
    [choice] = gateway.complete(logprobs=0, return_tokens_as_token_ids=False).json()["choices"]
    assert choice["logprobs"]["tokens"] == [tokenizer.vocabulary.label(100)]


def test_tokenizer_info_has_the_special_tokens_and_the_template_in_use(gateway):
    info = gateway.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", TEMPLATE)
    assert info["tokenizer_class"] == "GPT2Tokenizer"


def test_a_reasoning_models_whole_reply_counts_its_reasoning(gateway, scheduler, encode):
    plain = gateway.chat().json()
    assert plain["choices"][0]["message"]["reasoning"] is None
    assert plain["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}
    scheduler.will_say([*encode("<think>"), *encode("Let me see"), *encode("</think>Four")])
    usage = gateway.chat(include_reasoning=False).json()["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_a_model_card_says_where_its_tokenizer_is(gateway):
    [card] = gateway.http.get("/v1/models").json()["data"]
    assert card["root"] == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_response_may_carry_the_name_that_its_request_is_known_by(gateway, scheduler):
    made = gateway.complete(stream=True).headers["x-request-id"]
    assert len(made) == 32 and made in scheduler.submitted().names
    refused = gateway.http.get("/nothing", headers={"X-Request-Id": "mine"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (404, "mine")
