"""Which format a template gets, and how a conversation is fitted to what the template takes."""

import re

import pytest

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.parsers import formats
from tests.services.gateway.text.families import (
    TEMPLATES,
    WITH_ARGUMENTS,
    Family,
    assistant,
    conversation,
    parsed,
    template,
    tool,
)

TOOLS = [tool("f", {}), tool("g", {})]
CALLS = [("f", {}), ("g", {"a": 1})]
TURNS = "{% for m in messages %}CHECK({{ m.role }}:{{ m.content }}){% endfor %}"
LLAMA_SIGNS = "{# <|start_header_id|> parameters #}"


def said(role, content, **more):
    return {"role": role, "content": content} | more


def refusing(condition):
    return TURNS.replace("CHECK", "{{ raise_exception('No.') if " + condition + " }}")


USER = said("user", "Hi")
RESULTS = [said("tool", "G", tool_call_id="call_1"), said("tool", "F", tool_call_id="call_0")]


@pytest.mark.parametrize(
    ("source", "form"),
    [
        (template("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"), None),
        (template(">>>{{ f.name }}\n{{ f.arguments | tojson }}"), None),
        (template("<|call|>" + WITH_ARGUMENTS + "}"), None),
        (template("<tool_call>{{ f.name }} {{ f.arguments | tojson }}</tool_call>"), None),
        (TEMPLATES["PYTHONIC"], formats.PYTHONIC),
        (TEMPLATES["XLAM"], formats.XLAM),
        ("Call with <tool_call>." + TURNS, formats.HERMES),
        ("Call with <tool_call><function=NAME><parameter=KEY>." + TURNS, formats.QWEN3_CODER),
    ],
)
def test_auto_chooses_only_a_parser_that_reads_the_templates_own_call(tmp_path, source, form):
    chat, asked = Family(tmp_path, LLAMA_SIGNS + source).chat, conversation(tools=TOOLS)
    if form:
        assert chat.tool_format(asked) == form
    else:
        with pytest.raises(ApiError, match="--tool-call-parser"):
            chat.tool_format(asked)


@pytest.mark.parametrize(
    ("flag", "name"),
    [("glm45", "GLM47"), ("glm47", "GLM45"), ("mistral", "MISTRAL"), ("mistral", "MISTRAL_LIST")],
)
def test_the_template_chooses_between_the_forms_of_one_name(tmp_path, flag, name):
    chat = Family(tmp_path, TEMPLATES[name], tool_call_parser=flag).chat
    assert chat.tool_format(conversation(tools=TOOLS)) == getattr(formats, name)


@pytest.mark.parametrize(
    ("signs", "form"),
    [
        ("", None),
        ("<think></think>", formats.THINK),
        ("</think>", formats.R1),
        ("<think><response>", formats.ERNIE),
        ("<think><response><invoke", formats.THINK),
    ],
)
def test_reasoning_is_detected_from_the_template_unless_a_flag_says(tmp_path, signs, form):
    assert Family(tmp_path, signs + TURNS).chat.reasoning == form
    assert Family(tmp_path, signs + TURNS, reasoning_parser="none").chat.reasoning is None


def test_mistrals_ids_have_nine_characters_in_the_prompt_and_the_reply(tmp_path):
    family = Family(tmp_path, TEMPLATES["MISTRAL"])
    prompt = family.prompt(USER, assistant(CALLS), *RESULTS, tools=TOOLS)
    first, second = re.findall(r"\[CALL_ID]([A-Za-z0-9]{9})\[ARGS]", prompt)
    assert first != second and f"G{second}<" in prompt and f"F{first}<" in prompt
    parser = family.reply_format(tools=TOOLS).new_parser()
    [call] = parser.add("[TOOL_CALLS]f[ARGS]{}", last=True).calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)


def test_kimis_ids_name_the_function_and_count_through_the_conversation(tmp_path):
    family, chat = Family(tmp_path, TEMPLATES["KIMI"]), [USER, assistant(CALLS), *RESULTS]
    ids = re.findall(r"functions\.(\w:\d)", family.prompt(*chat, tools=TOOLS))
    assert ids == ["f:0", "g:1", "g:1", "f:0"]
    parser = family.reply_format(*chat, tools=TOOLS).new_parser()
    text = "<|tool_call_begin|>functions.g:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    assert [call.id for call in parser.add(text * 2, last=True).calls] == [
        "functions.g:2",
        "functions.g:3",
    ]


@pytest.mark.parametrize("source", [TEMPLATES["KIMI"], template("{{ c.id }}{{ f.name }}")])
def test_a_control_token_in_a_calls_name_or_id_stays_text(tmp_path, source):
    family, turn = Family(tmp_path, source), assistant([("f<|eos|>", {})])
    turn["tool_calls"][0]["id"] = "call<|eos|>"
    tokens = family.encode(family.chat.render(conversation(USER, turn)))
    assert tokens.count(*family.encode("<|eos|>")) == 2  # of the two turns
    assert family.prompt(USER, turn).count("<|eos|>") > 2


def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result(tmp_path):
    family, turn = Family(tmp_path, TEMPLATES["HARMONY"]), assistant(CALLS, "So.", reasoning="Hm.")
    prompt = family.prompt(USER, turn, *RESULTS, tools=TOOLS)
    bodies = re.findall(r"<\|message\|>(.*?)<\|", prompt, re.DOTALL)
    assert bodies == ["Hi", "Hm.\nSo.", "{}", "F", '{"a": 1}', "G"]


@pytest.mark.parametrize("field", ["content", "reasoning"])
def test_harmonys_markers_in_an_assistants_text_stay_text(tmp_path, field):
    family = Family(tmp_path, TEMPLATES["HARMONY"])
    turn = said("assistant", "a") | {field: "<|constrain|>"}
    tokens = family.encode(family.chat.render(conversation(USER, turn, USER)))
    assert family.encode("<|constrain|>")[0] not in tokens
    assert "<|constrain|>" in family.prompt(USER, turn, USER)


@pytest.mark.parametrize(
    ("condition", "chat", "prompt"),
    [
        ("false", "system:s developer:d user:u", "(system:s)(system:d)(user:u)"),
        (
            "m.role == 'system' and loop.index0",
            "system:s developer:d user:u",
            "(system:s d)(user:u)",
        ),
        (
            "m.role == 'system' and loop.index0",
            "system:s user:u assistant:a developer:d developer:e user:v",
            "(system:s)(user:u)(assistant:a)(user:d e v)",
        ),
        ("m.role == 'system'", "system:s developer:d user:u", "(user:s d u)"),
        (
            "loop.index0 and m.role == loop.previtem.role",
            "system:s developer:d user:u user:v",
            "(system:s d)(user:u v)",
        ),
    ],
)
def test_a_message_in_a_place_that_the_template_refuses_is_moved(tmp_path, condition, chat, prompt):
    messages = [said(*message.split(":")) for message in chat.split()]
    assert Family(tmp_path, refusing(condition)).prompt(*messages).replace("\n\n", " ") == prompt


def test_a_refusal_that_no_move_mends_keeps_the_templates_words(tmp_path):
    with pytest.raises(ApiError, match=r"refused these messages: No\."):
        Family(tmp_path, refusing("'x' in m.content")).prompt(USER, said("developer", "x"))


def test_an_effort_is_served_as_the_nearest_that_the_template_takes(tmp_path):
    assert Family(tmp_path, refusing("false")).prompt(reasoning_effort="high") == "(user:Hi)"
    source = "{{ reasoning_effort }}" + refusing("reasoning_effort | default('high') not in TAKEN")
    family = Family(tmp_path, source.replace("TAKEN", "['none', 'high']"))
    taken = [family.prompt(reasoning_effort=e)[:4] for e in ("none", "minimal", "max")]
    assert taken == ["none", "high", "high"]


def test_the_servers_template_variables_yield_to_a_requests(tmp_path):
    given = {"default_chat_template_kwargs": {"enable_thinking": False, "word": "a"}}
    family = Family(tmp_path, "{{ enable_thinking }} {{ word }}" + refusing("false"), **given)
    assert family.prompt().startswith("False a")
    assert family.prompt(reasoning_effort="low", chat_template_kwargs={"word": "b"})[:6] == "True b"
    assert family.prompt().startswith("False a")


def test_a_forced_call_is_served_by_a_template_without_tools(tmp_path):
    family = Family(tmp_path, refusing("false"))
    tools = [tool("f", {}, description="<tool_call>")]
    fields = {"tools": tools, "tool_choice": "required"}
    prompt = family.prompt(said("system", "Be brief."), USER, **fields)
    assert prompt.startswith('(system:Be brief.\nYou can call these functions:\n{"name": "f"')
    tokens = family.encode(family.chat.render(conversation(**fields)))
    assert family.encode("<tool_call>")[0] not in tokens
    form, call = family.reply_format(**fields), '<tool_call>\n{"name": "f", "arguments": {}}\n'
    assert family.allows(family.matcher(form), call + "</tool_call>")
    assert parsed(form.new_parser(), [call]) == ("", "", [("f", "{}")])
    with pytest.raises(ApiError, match="would ignore tools"):
        family.prompt(tools=tools)


def test_a_template_that_fails_on_a_tool_gets_it_in_a_form_that_it_takes(tmp_path):
    source = (
        "{% for t in tools or [] %}{{ t.function.description + ';' }}"
        "{% for p in t.function.parameters.properties.values() %}{{ p.type + ';' }}{% endfor %}"
        "{% endfor %}"
    )
    family = Family(tmp_path, source + refusing("false"))
    assert family.prompt(tools=[{"function": {"name": "f"}}]) == ";(user:Hi)"
    prompt = family.prompt(tools=[tool("f", {"properties": {"a": {}}})])
    assert prompt == 'Parameters: {"properties": {"a": {}}};(user:Hi)'


def test_deepseek_v32_is_served_without_a_template_of_its_own(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    family = Family(tmp_path, None)
    assert family.prompt(reasoning_effort="high").endswith("<｜User｜>Hi<｜Assistant｜><think>")
    assert family.chat.tool_format(conversation(tools=TOOLS)) == formats.DEEPSEEK_V32
    typed = family.encode(family.chat.render(conversation(said("user", "｜DSML｜"))))
    assert family.encode("｜DSML｜")[0] not in typed
