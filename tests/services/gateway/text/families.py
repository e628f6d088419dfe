"""Small chat templates that write calls as each family does, and models that have them."""

import json
import re
import string

import msgspec

from sluice.services.gateway.inputs.openai_bodies import Conversation
from sluice.services.gateway.text.chat_format import DEEPSEEK_V32_TEMPLATE, ChatFormat
from sluice.services.gateway.text.grammar.check import check
from sluice.services.gateway.text.parsers import formats
from sluice.services.gateway.text.reply_format import reply_format
from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.services.gateway.text.vocabulary import UNPRINTABLE_BYTES
from sluice.shared.grammar.matcher import compile_grammar, grammar_tokenizer
from sluice.shared.settings import Settings

EOS = "<|eos|>"
THINK = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
TEXT = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}\
{{ "{" }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}\
{{ "," if not loop.last }}{% endfor %}}\
{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ "," if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def template(call, between="", around=("", ""), thought=THINK, macros=""):
    """`call` has the function as `f`. In it, ARGUMENTS(...) repeats for each `k` and `v`."""
    each = r"{% for k, v in f.arguments | items %}\1{% endfor %}"
    call = re.sub(r"ARGUMENTS\((.*)\)END", each, call, flags=re.DOTALL)
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + f"{call}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"
    )
    text = (
        macros + "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>" + thought
    ) + "{{ m.content }}{% if m.tool_calls %}"
    text += calls.join(around) + "{% endif %}{{ m.tool_call_id }}" + EOS + "{% endfor %}"
    text += "{{ '<|assistant|>' if add_generation_prompt }}"
    return text.replace("%}\n", "%}{{ '\\n' }}")  # which Jinja would trim


OBJECT = '{"name": "{{ f.name }}", "KEY": {{ f.arguments | tojson }}'
WITH_ARGUMENTS = OBJECT.replace("KEY", "arguments")
DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
HARMONY = """{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}\
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>\
{{ m.thinking }}<|end|>{% endif %}\
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.\
{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>\
{% else %}<|start|>{{ m.role }}{{ "<|channel|>final" if m.role == "assistant" }}<|message|>\
{{ m.content }}<|end|>{% endif %}{% endfor %}{{ "<|start|>assistant" if add_generation_prompt }}"""
TEMPLATES = {
    "HERMES": template("<tool_call>\n" + WITH_ARGUMENTS + "}\n</tool_call>", "\n"),
    "LLAMA3_JSON": template(OBJECT.replace("KEY", "parameters") + "}"),
    "XLAM": template(WITH_ARGUMENTS + "}", ", ", "[]"),
    "MISTRAL_LIST": template(
        WITH_ARGUMENTS + ', "id": "{{ c.id }}"}', ", ", ("[TOOL_CALLS] [", "]")
    ),
    "MISTRAL": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        thought=THINK.replace("<think>", "[THINK]").replace("</think>", "[/THINK]"),
    ),
    "DEEPSEEK_V3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        "{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>",
        "\n",
        DEEPSEEK,
    ),
    "DEEPSEEK_V31": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"
        "<｜tool▁call▁end｜>",
        around=DEEPSEEK,
    ),
    "DEEPSEEK_V32": DEEPSEEK_V32_TEMPLATE.read_text(),
    "KIMI": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
        "<|tool_call_end|>",
        around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "QWEN3_CODER": template(
        "<tool_call>\n<function={{ f.name }}>\nARGUMENTS(<parameter={{ k }}>\n"
        "{{ v | tojson if v is sequence and v is not string else v }}\n</parameter>\n)END"
        "</function>\n</tool_call>",
        "\n",
    ),
    "GLM45": template(
        "<tool_call>{{ f.name }}\nARGUMENTS(<arg_key>{{ k }}</arg_key>\n"
        f"<arg_value>{TEXT}</arg_value>\n)END</tool_call>",
        "\n",
    ),
    "GLM47": template(
        "<tool_call>{{ f.name }}ARGUMENTS(<arg_key>{{ k }}</arg_key>"
        f"<arg_value>{TEXT}</arg_value>)END</tool_call>"
    ),
    "MINIMAX_M2": template(
        '<invoke name="{{ f.name }}">\nARGUMENTS(<parameter name="{{ k }}">'
        f"{TEXT}</parameter>\n)END</invoke>\n",
        around=("<minimax:tool_call>\n", "</minimax:tool_call>"),
    ),
    "GEMMA4": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought=THINK.replace("<think>", "<|channel>thought\n").replace("</think>", "<channel|>"),
        macros=GEMMA_VALUE,
    ),
    "PYTHONIC": template(
        "{{ f.name }}(ARGUMENTS({{ k }}={{ '%r' % (v,) }}{{ ', ' if not loop.last }})END)",
        ", ",
        "[]",
    ),
    "HARMONY": HARMONY,
}
FORMS = {name: getattr(formats, name) for name in TEMPLATES}
# What the families' tokenizers have as tokens. The tags inside Qwen's and MiniMax's calls are text.
TOKEN = re.compile(
    r"<\|[^<>\s]+>|<\w+\|>|<｜(?!DSML).*?｜>|｜DSML｜|\[/?[A-Z_]+]"
    r"|</?(?:think|tool_call|arg_key|arg_value|minimax:tool_call)>"
)
MARKERS = "".join(TEMPLATES.values()) + "<|constrain|><|return|><|python_tag|><|tool_response>"
TOKENS = [EOS, *sorted(set(TOKEN.findall(MARKERS)) - {EOS})]


def write_tokenizer(folder, *, markers_are_tokens=True):
    """A byte-level tokenizer with pieces that span the borders of markers, as real ones do."""
    spelled = {byte: chr(character) for character, byte in UNPRINTABLE_BYTES.items()}
    pieces = [spelled.get(byte, chr(byte)) for byte in range(256)]
    merges = [*(">Ċ", "</", '">', "ĊĊ", '",', '":', "}}", '{"', ")]", '="', "(){"[:2], "Ċ<")]
    merges += [a + b for a in "aeiou" for b in string.ascii_lowercase]
    vocab = {piece: token for token, piece in enumerate(pieces + merges)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        flags | {"id": token, "content": content, "special": True}
        for token, content in enumerate(TOKENS if markers_are_tokens else [EOS], len(vocab))
    ]
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    model = {"type": "BPE", "vocab": vocab, "merges": [list(merge) for merge in merges]}
    spec = {"version": "1.0", "added_tokens": added, "model": model}
    spec |= {"pre_tokenizer": level, "decoder": level}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS, "bos_token": ""}))
    return len(vocab) + len(added)


class Family:
    """A model's side of a chat, from its template to its grammar and its parser."""

    def __init__(self, folder, source, *, markers_are_tokens=True, **settings):
        size = write_tokenizer(folder, markers_are_tokens=markers_are_tokens)
        self.tokenizer = Tokenizer(folder, size)
        self.masks = grammar_tokenizer(folder, folder, size)
        settings = Settings(model=str(folder), chat_template=source, **settings)
        self.chat = ChatFormat(folder, self.tokenizer, settings)

    def prompt(self, *messages, **fields):
        """The prompt as the tokenizer reads it, with typed control tokens spelled out."""
        tokens = self.encode(self.chat.render(conversation(*messages, **fields)))
        return self.tokenizer.vocabulary.decode(tokens)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def reply_format(self, *messages, **fields):
        asked = conversation(*messages, **fields)
        return reply_format(self.chat, asked, self.chat.render(asked))

    def verdict(self, form):
        return check(self.masks, msgspec.json.encode(form.structure))

    def matcher(self, form):
        verdict = self.verdict(form)
        assert not verdict.problem, verdict.problem
        return compile_grammar(self.masks, verdict.grammar)

    def allows(self, matcher, text):
        matcher, tokens = matcher.deep_copy(), self.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def conversation(*messages, **fields):
    messages = messages or [{"role": "user", "content": "Hi"}]
    return msgspec.convert({"messages": list(messages)} | fields, Conversation)


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}


def assistant(calls, content="", **more):
    written = [
        {"id": f"call_{n}", "type": "function", "function": {"name": f, "arguments": json.dumps(a)}}
        for n, (f, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": written} | more


def parsed(parser, pieces, *, cut=False):
    """Join the deltas as a client does: the reasoning, the content, and each name and arguments."""
    deltas = [parser.add(piece, last=False) for piece in pieces]
    deltas.append(parser.add("", last=True, cut=cut))
    calls = []
    for call in (call for delta in deltas for call in delta.calls):
        if call.index == len(calls):
            assert call.id
            calls.append([call.function.name, ""])
        else:
            assert call.index == len(calls) - 1 and not call.id and not call.function.name
        calls[call.index][1] += call.function.arguments
    thought, content = "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas)
    return thought, content, [tuple(call) for call in calls]
