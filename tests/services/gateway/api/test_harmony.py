"""A Harmony model through the gateway: its channels, its stop tokens, and a loop of tool calls."""

import json

import pytest

from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.grammar.matcher import compile_grammar, grammar_tokenizer
from tests.services.gateway.stand_in import MODEL, running_mesh
from tests.services.gateway.text.families import TEMPLATES, tool, write_tokenizer

SIZE = 512
THOUGHT = "<|channel|>analysis<|message|>I need the time.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.now <|constrain|>json<|message|>{"zone": "UTC"}<|call|>'
ANSWER = "<|channel|>final<|message|>Noon.<|return|>"
NOW = tool("now", {"properties": {"zone": {"type": "string"}}}, strict=True)


@pytest.fixture(scope="module")
def folder(smollm2_folder, tmp_path_factory):
    """Its configs name neither <|call|> nor <|return|> as an end."""
    folder = tmp_path_factory.mktemp("harmony")
    write_tokenizer(folder)
    config = json.loads((smollm2_folder / "config.json").read_text())
    config |= {"vocab_size": SIZE, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATES["HARMONY"])
    return folder


@pytest.fixture(scope="module")
def mesh(folder):
    with running_mesh(folder) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def encode(folder):
    tokenizer = Tokenizer(folder, SIZE)
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def test_a_loop_ends_at_each_stop_token_and_keeps_its_reasoning(gateway, scheduler, encode, folder):
    messages, completions = [{"role": "user", "content": "Time?"}], gateway.openai.chat.completions
    scheduler.will_say(encode(THOUGHT + CALL), "stop")
    with completions.stream(model=MODEL, messages=messages, tools=[NOW]) as stream:
        choice = stream.get_final_completion().choices[0]
    [call], params = choice.message.tool_calls, scheduler.submitted().params
    assert (call.function.name, call.function.arguments) == ("now", '{"zone": "UTC"}')
    assert (choice.message.reasoning, choice.finish_reason) == ("I need the time.", "tool_calls")
    assert not choice.message.content
    assert set(encode("<|call|><|return|>")) <= set(params.stop_ids)
    assert encode("<|end|>")[0] not in params.stop_ids
    matcher = compile_grammar(grammar_tokenizer(folder, folder, SIZE), params.grammar)
    for reply in (THOUGHT + CALL, THOUGHT + ANSWER):
        assert matcher.validate_tokens(encode(reply)) == len(encode(reply))

    messages += [
        choice.message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "12"},
    ]
    scheduler.will_say(encode(THOUGHT + ANSWER), "stop")
    choice = completions.create(model=MODEL, messages=messages, tools=[NOW]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Noon.", "stop")
    prompt = Tokenizer(folder, SIZE).vocabulary.decode(scheduler.submitted(2).prompt)
    assert THOUGHT + " to=functions.now" in prompt


def test_with_no_tools_the_channels_are_parsed_and_a_format_holds_the_final_one(
    gateway, scheduler, encode, folder
):
    reply = encode(THOUGHT + ANSWER)
    scheduler.will_say(reply, "stop")
    message = gateway.chat(guided_choice=["Noon."]).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("I need the time.", "Noon.")
    grammar = scheduler.submitted().params.grammar
    matcher = compile_grammar(grammar_tokenizer(folder, folder, SIZE), grammar)
    assert matcher.validate_tokens(encode("Noon.")) == 0
    assert matcher.consume_tokens(reply[:-1]) and matcher.is_accepting()


def test_responses_and_messages_carry_the_reasoning_back_too(gateway, scheduler, encode, folder):
    user, schema = {"role": "user", "content": "Time?"}, NOW["function"]["parameters"]
    scheduler.will_say(encode(THOUGHT + CALL), "stop")
    asked = {"model": MODEL, "tools": [{"type": "function", "name": "now", "parameters": schema}]}
    output = gateway.http.post("/v1/responses", json=asked | {"input": [user]}).json()["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "12"}
    gateway.http.post("/v1/responses", json=asked | {"input": [user, *output, result]})

    asked = {"model": MODEL, "max_tokens": 300, "tools": [{"name": "now", "input_schema": schema}]}
    blocks = gateway.http.post("/v1/messages", json=asked | {"messages": [user]}).json()["content"]
    result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "12"}
    turns = [user, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    gateway.http.post("/v1/messages", json=asked | {"messages": turns})

    decode = Tokenizer(folder, SIZE).vocabulary.decode
    kept = [THOUGHT + " to=functions.now" in decode(submit.prompt) for submit in scheduler.submits]
    assert kept == [False, True, False, True]
