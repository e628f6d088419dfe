"""Tool calls and reasoning as a client sees them, given the exact tokens."""

import json
import shutil

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from sluice.services.gateway.text.tokenizer import Tokenizer
from tests.services.gateway.api.test_requests import error_of
from tests.services.gateway.stand_in import MODEL, running_mesh
from tests.support import DATA

EOS = 2
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINKING = "{{ {true: '<think>\\n', false: '<think></think>'}.get(enable_thinking, '') }}"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
ASK = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
ARGUMENTS = [("f", '{"a": {"b": ["🦊"]}}'), ("g", "{}")]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in ARGUMENTS
)


@pytest.fixture(scope="module")
def folder(smollm2_folder, tmp_path_factory):
    """The markers are special tokens here, which a reply would otherwise hide."""
    folder = tmp_path_factory.mktemp("tools")
    spec = json.loads((smollm2_folder / "tokenizer.json").read_text())
    like = spec["added_tokens"][0]
    spec["added_tokens"] += [like | {"id": n, "content": m} for n, m in enumerate(MARKERS, 49152)]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    config = json.loads((smollm2_folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 49160}))
    shutil.copy(smollm2_folder / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text((DATA / "hermes.jinja").read_text() + THINKING)
    return folder


@pytest.fixture(scope="module")
def mesh(folder):
    with running_mesh(folder) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def encode(folder):
    tokenizer = Tokenizer(folder, 49160)
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture
def answer(gateway, scheduler, encode):
    def answer(text, finish="stop", **fields):
        scheduler.will_say(encode(text) + [EOS] * (finish == "stop"), finish)
        return gateway.chat(**fields).raise_for_status().json()["choices"][0]

    return answer


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_the_clients_helper_joins_deltas_into_the_unstreamed_message(gateway, scheduler, encode):
    tokens = [*encode(f"<think>\nHm.\n</think>\n\nOn it.\n{CALLS}"), EOS]
    scheduler.will_say(tokens, "stop")
    whole = gateway.openai.chat.completions.create(**ASK).choices[0]
    assert scheduler.submitted().params.grammar is None

    scheduler.will_say([])
    state = ChatCompletionStreamState()
    stream = gateway.openai.chat.completions.create(**ASK, stream=True)
    for at, token in enumerate(tokens):
        scheduler.emit(scheduler.submitted(2), at, [token], "stop" if token == EOS else None)
        state.handle_chunk(next(stream))
    for choice in (whole, state.get_final_completion().choices[0]):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Hm.", "Hm.")
        assert (message.content, calls_of(message)) == ("On it.", ARGUMENTS)
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"


def test_without_parallel_calls_those_after_the_first_are_content(answer):
    message = answer(CALLS, tools=TOOLS, parallel_tool_calls=False)["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["f"]
    assert message["content"] == CALLS[CALLS.rindex("<tool_call>") :]


def test_a_call_in_reasoning_that_never_closes_counts_unless_the_reply_was_cut(answer):
    ended = answer(f"<think>\nHm.\n{CALLS}", tools=TOOLS)
    assert [call["function"]["name"] for call in ended["message"]["tool_calls"]] == ["f", "g"]
    assert (ended["message"]["reasoning"], ended["finish_reason"]) == ("Hm.", "tool_calls")
    cut = answer(f"<think>\nHm.\n{CALLS}\nOr", "length", tools=TOOLS)["message"]
    assert (cut["reasoning"], cut.get("tool_calls")) == (f"Hm.\n{CALLS}\nOr", None)


def test_with_tool_choice_none_nothing_is_read_as_a_call(answer):
    choice = answer(CALLS, tools=TOOLS, tool_choice="none", skip_special_tokens=False)
    assert choice["message"] == {"role": "assistant", "content": CALLS, "reasoning": None}
    assert choice["finish_reason"] == "stop"


def test_a_call_cut_short_ends_with_length(answer):
    choice = answer('<tool_call>{"name": "f", "arguments": {"a', "length", tools=TOOLS)
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"a'
    assert choice["finish_reason"] == "length"


def test_the_end_of_the_prompt_says_whether_the_reply_starts_as_reasoning(answer):
    opened = answer("Hm.", "length", chat_template_kwargs={"enable_thinking": True})["message"]
    assert (opened["reasoning"], opened["content"]) == ("Hm.", None)
    closed = answer("Hm.", "length", reasoning_effort="none")["message"]
    assert closed == {"role": "assistant", "content": "Hm.", "reasoning": None}
    hidden = answer("Hm.</think>Hi", reasoning_effort="low", include_reasoning=False)["message"]
    assert hidden == {"role": "assistant", "content": "Hi", "reasoning": None}


def test_a_forced_or_strict_function_has_a_grammar_and_a_bad_schema_is_refused(gateway, scheduler):
    strict = {"name": "f", "strict": True, "parameters": {"properties": {"city": {}}}}
    gateway.chat(tools=TOOLS, tool_choice="required").raise_for_status()
    gateway.chat(tools=[{"function": strict}]).raise_for_status()
    assert all("<[49154]>" in submit.params.grammar for submit in scheduler.submits)
    for parameters in (
        {"type": "string"},
        {"properties": {"a": {"type": "array", "uniqueItems": True}}},
    ):
        reply = gateway.chat(tools=[{"function": strict | {"parameters": parameters}}])
        assert error_of(reply, 400)["param"] == "tools"


@pytest.mark.parametrize(
    "stop", [{"stop": "</think>"}, {"stop": "No"}, {"stop_token_ids": [49153]}]
)
def test_a_callers_stop_does_not_make_a_draft_a_call(gateway, scheduler, encode, stop):
    scheduler.will_say(encode(f"<think>\nMaybe {CALLS} No.</think>"), "stop")
    choice = gateway.chat(tools=TOOLS, **stop).raise_for_status().json()["choices"][0]
    assert choice["finish_reason"] == "stop" and "tool_calls" not in choice["message"]
    assert CALLS in choice["message"]["reasoning"]
