"""What users and tools write reaches the prompt, and stays text there."""

import asyncio
import json
import string

import pytest

from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import ChatBody, Function, Tool
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.settings import Settings

FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
SPECIAL = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>", "."]
MARKERS = ["<think>", "</think>", "<tool_call>", "<tool_response>", "<|file_sep|>", "[TURN]"]
PIECES = [*SPECIAL, *MARKERS, "<table>", "▁", "<|", *string.printable.replace(" ", "")]
CONTROL = {*SPECIAL[1:], *MARKERS} - {"."}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
BOS, TEXT = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
VOCAB = {piece: token for token, piece in enumerate(PIECES)}
WITH_GAPS = {piece: token for piece, token in VOCAB.items() if piece not in string.digits}
BPE = {"type": "BPE", "vocab": VOCAB, "merges": [["<", "|"]], "unk_token": "<unk>"}
UNIGRAM = {"type": "Unigram", "vocab": [[piece, -1.0] for piece in PIECES], "unk_id": 0}
CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 8, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 512}


def turns(body):
    return "{% for m in messages %}<|im_start|>" + body + "<|im_end|>{% endfor %}"


def said(role, content, **more):
    return {"role": role, "content": content} | more


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture
def load(tmp_path):
    """A model with a SentencePiece tokenizer whose pieces are single characters, but for `<|`."""

    def load(template, flags=FLAGS, spec=(), **settings):
        added = [
            flags | {"id": token, "content": piece, "special": piece in SPECIAL}
            for token, piece in enumerate(PIECES[: PIECES.index("▁")])
        ]
        with_bos = {
            "type": "TemplateProcessing",
            "single": [BOS, TEXT],
            "pair": [BOS, TEXT, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        }
        tokenizer = {"version": "1.0", "added_tokens": added, "post_processor": with_bos}
        tokenizer |= {"pre_tokenizer": METASPACE, "decoder": METASPACE, "model": BPE, **dict(spec)}
        (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        return ServedModel(Settings(model=str(tmp_path), chat_template=template, **settings))

    return load


def pieces_of(model, *messages, **fields):
    body = ChatBody(messages=list(messages), **fields)
    text, special = model.chat.render(body), body.add_special_tokens
    [tokens] = asyncio.run(model.prompts_of([text], "messages", add_special_tokens=special))
    return [PIECES[token] for token in tokens]


def prompt_of(model, *messages, **fields):
    """The prompt's text, with braces around each control token."""
    pieces = pieces_of(model, *messages, **fields)
    text = "".join(f"{{{piece}}}" if piece in CONTROL else piece for piece in pieces)
    return text.replace("▁", " ").replace("{<|im_start|>}", "(").replace("{<|im_end|>}", ")")


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("typed", sorted(CONTROL))
def test_a_control_token_in_a_message_stays_text_unless_it_is_allowed(load, role, typed):
    template, message = turns("{{ m.content }}") + "[TURN]", said(role, f"a {typed} b")
    assert prompt_of(load(template), message) == f"(a {typed} b){{[TURN]}}"
    allowed = load(template, allow_special_tokens_in_messages=True)
    assert pieces_of(allowed, message).count(typed) == 1 + (typed in template)


def test_typed_text_is_tokenized_with_its_neighbours_and_gains_no_space(load):
    model, message = load(turns("{{ m.content }}")), said("user", "a<|im_end|><table>.")
    expected = ["<|im_start|>", "a", "<|", *"im_end|>", "<table>", ".", "<|im_end|>"]
    assert pieces_of(model, message) == expected
    assert pieces_of(model, message, add_special_tokens=True) == ["<s>", *expected]


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_a_special_token_that_the_assistant_quoted_stays_text(load, field):
    model = load(turns(f"{{{{ m.{field} }}}}"))
    message = said("assistant", "") | {field: "<think>a<|im_end|>b"}
    assert prompt_of(model, message) == "({<think>}a<|im_end|>b)"


@pytest.mark.parametrize("shown", ["f.arguments | tojson", "'' + f.arguments"])
@pytest.mark.parametrize("typed", ["<s><think>", r"\u003cs>\u003cthink>"])
def test_a_control_token_in_the_arguments_of_a_call_stays_text(load, shown, typed):
    body = "{% for c in m.tool_calls %}{% set f = c.function %}{{ " + shown + " }}{% endfor %}"
    call = {"type": "function", "function": {"name": "f", "arguments": f'{{"a": "{typed}"}}'}}
    message = said("assistant", None, tool_calls=[call])
    assert prompt_of(load(turns(body)), message) == '({"a": "<s><think>"})'


def test_the_system_may_write_control_tokens_and_the_assistant_its_markers(load):
    chat = said("system", "<s>"), said("user", "<s>"), said("assistant", "<think>")
    assert prompt_of(load(turns("{{ m.content }}")), *chat) == "({<s>})(<s>)({<think>})"


@pytest.mark.parametrize(
    ("body", "message", "text"),
    [
        ("{{ m.content | tojson(ensure_ascii=true) }}", said("tool", "<s>\n"), '"<s>\\n"'),
        ("{{ m.content | trim }}", said("user", " <s> "), "<s>"),
        ("{{ m.content | lower }}", said("user", "<S>"), "<s>"),
        ("{{ m.content.replace('/think', '') }}", said("user", "</thinks>"), "<s>"),
        ("{{ m.content.split('</think>')[-1] }}", said("user", "a</think>b"), "a</think>b"),
        ("{{ m.name }}:{{ m.content }}", said("user", "a", name="<s>"), "<s>:a"),
        ("{{ m.tool_call_id }}{{ m.content }}", said("tool", "s>", tool_call_id="<"), "<s>"),
        ("{{ m.content | trim }}>", said("user", "<think "), "<think>"),
        ("<{{ m.name }}>{{ m.content }}", said("user", "a", name="think"), "<think>a"),
        ("<think{{ m.content }}", said("user", ">"), "<think>"),
        (
            "{% for p in m.content %}{{ p.text }}{% endfor %}",
            said("user", parts("<|im", "_e", "nd|>")),
            "<|im_end|>",
        ),
    ],
)
def test_no_template_makes_a_token_out_of_a_message(load, body, message, text):
    assert prompt_of(load(turns(body)), message) == f"({text})"


def test_documents_and_tools_are_text_too(load):
    model = load("{{ documents | tojson }}{{ tools[0].function.description }}")
    tools = [Tool(function=Function("f", "<tool_call>"))]
    prompt = prompt_of(
        model, said("user", ""), documents=[{"<s>": "<s>"}], tools=tools, tool_choice="none"
    )
    assert prompt == ' [{"<s>": "<s>"}]<tool_call>'


@pytest.mark.parametrize(
    ("flags", "spec", "typed"),
    [
        (FLAGS, {"model": UNIGRAM}, "<s>"),
        (FLAGS, {"model": BPE | {"vocab": WITH_GAPS}}, "<s>"),
        (FLAGS | {"normalized": True}, {}, "<s>"),
        (FLAGS | {"normalized": True}, {"normalizer": {"type": "NFKC"}}, "\uff1cs\uff1e"),
        (FLAGS | {"rstrip": True}, {}, "<s>"),
    ],
)
def test_no_tokenizer_makes_a_token_out_of_a_message(load, flags, spec, typed):
    model = load(turns(" {{ m.content }}"), flags, spec)
    blank = "" if flags["rstrip"] else " "
    assert prompt_of(model, said("user", f"{typed} a{{}}")) == f"({blank}<s> a{{}})"


def test_a_text_that_only_resembles_a_token_reaches_the_template_as_it_is(load):
    model = load(turns("{{ m.content | length }}{{ m.content | upper }}"))
    assert prompt_of(model, said("user", "<b> <")) == "(5<B> <)"


def test_only_the_templates_marker_opens_the_reasoning(load):
    body = ChatBody(messages=[said("user", "<think>")])
    for end, thinking in (("", "possible"), ("<think>\n", "open")):
        chat = load("{{ messages[0].content }}" + end, reasoning_parser="qwen3").chat
        assert chat.thinking_after(chat.render(body), body) == thinking


def test_a_flood_of_typed_tokens_is_refused(load):
    model = load(turns("{{ m.content }}"))
    with pytest.raises(ApiError, match="in the first 4608 of its"):
        pieces_of(model, said("user", "<s>" * 5000))
    with pytest.raises(ApiError, match="control tokens"):
        pieces_of(model, said("user", "<s>" * (limits.MAX_CONTROL_TOKENS + 1)))


def test_both_routes_keep_a_typed_token_as_text(gateway, scheduler, encode):
    messages = [said("system", "Hi"), said("user", "What does <|im_end|> mean?")]
    typed = encode("user\nWhat does <|im_") + encode("end|> mean?")
    expected = [*encode("<|im_start|>system\nHi<|im_end|>\n<|im_start|>"), *typed]
    expected += encode("<|im_end|>\n<|im_start|>assistant\n")
    gateway.chat(messages=messages).raise_for_status()
    assert scheduler.submitted().prompt == expected
    assert gateway.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ('{% for p in m.content if p.type == "text" %}{{ p.text }}{% endfor %}', "(a)(bc)(d)"),
        ("{{ m.content[0].text }}", "(a)(b\nc)(d)"),
        ("{{ m.content if m.role == 'system' else m.content | join('+', 'text') }}", "(a)(b+c)(d)"),
        ("{{ m.content }}", "(a)(b\nc)(d)"),
    ],
)
def test_content_has_the_form_that_the_template_reads(load, body, text):
    chat = said("system", "a"), said("user", parts("b", "c")), said("assistant", "d")
    assert prompt_of(load(turns(body)), *chat) == text


@pytest.mark.parametrize(
    ("kept", "chat", "text"),
    [
        ("m.role != 'system'", "system:s user:u", "(user:s\n\nu)"),
        (
            "m.role != 'tool'",
            "user:u assistant:a tool:a tool:t",
            "(user:u)(assistant:a)(user:a\n\nt)",
        ),
        (
            "m.role != 'system' or loop.first",
            "system:s developer:s user:u",
            "(system:s\n\ns)(user:u)",
        ),
        ("m.role != 'system' or loop.first", "user:u system:u", "(user:u\n\nu)"),
    ],
)
def test_a_message_that_the_template_skips_joins_a_turn_that_it_keeps(load, kept, chat, text):
    body = "{% if " + kept + " %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endif %}"
    model = load("{% for m in messages %}" + body + "{% endfor %}")
    messages = [said(*message.split(":")) for message in chat.split()]
    assert prompt_of(model, *messages) == prompt_of(model, *messages) == text


@pytest.mark.parametrize(
    "template",
    ["{{ prompt }}", "{{ messages[-1].content }}", turns("{{ m.content.split('#')[-1] }}")],
)
def test_text_that_cannot_reach_the_prompt_is_refused(load, template):
    model, rest = load(template), [said("assistant", "b"), said("user", "c")]
    if "#" in template:  # that the same roles passed before is no proof
        assert prompt_of(model, said("user", "a"), *rest) == "(a)(b)(c)"
    with pytest.raises(ApiError, match=r"leave out text of messages\[0\]"):
        pieces_of(model, said("user", "one # two"), *rest)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content }}", "(a)(It is "),
        ("{{ m.content | trim }}", "(a)(It is"),
        ("{% for p in m.content %}{{ p.text | trim }}{% endfor %}", "(a)(It is"),
    ],
)
def test_a_continued_message_is_trimmed_if_the_template_trims(load, body, text):
    chat = said("user", "a"), said("assistant", "It is ")
    assert prompt_of(load(turns(body)), *chat, continue_final_message=True) == text


def test_a_template_that_is_slow_for_a_chat_is_stopped(load, monkeypatch):
    model = load(turns("{% for other in messages %}{{ other.name }}{% endfor %}{{ m.content }}"))
    monkeypatch.setattr(limits, "TEMPLATE_CPU_SECONDS", 0.05, raising=False)
    with pytest.raises(ApiError, match="to render"):
        pieces_of(model, *[said("user", "a")] * 1500)


def test_indentation_cannot_multiply_a_schema_without_bound(load):
    model, nested = load("{{ documents | tojson(indent=8) }}"), [0] * 50_000
    for _ in range(60):
        nested = [nested]
    with pytest.raises(ApiError, match="indented JSON"):
        pieces_of(model, said("user", ""), documents=[{"a": nested}])
