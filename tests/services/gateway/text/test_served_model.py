"""Model folders: templates, special tokens, EOS ids and sampling defaults."""

import asyncio
import json
import logging
import threading
from datetime import datetime

import pytest

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import ChatBody, Function, Tool
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.text.chat_messages import plain_messages
from sluice.services.gateway.text.chat_template import ChatTemplate
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings

WORDS = ["<s>", "</s>", "<unk>"] + [f"▁w{n}" for n in range(3, 12)]
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
BOS, TEXT = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
FILES = {
    "config.json": {
        "model_type": "llama",
        "vocab_size": 10,
        "eos_token_id": 7,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    },
    "tokenizer.json": {
        "version": "1.0",
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
        "added_tokens": [
            {"id": at, "content": word, "special": True} | FLAGS
            for at, word in enumerate(WORDS[:3])
        ],
        "pre_tokenizer": METASPACE,
        "decoder": METASPACE,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [BOS, TEXT],
            "pair": [BOS, TEXT, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "WordLevel",
            "vocab": {word: at for at, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    },
    "tokenizer_config.json": {
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{{ messages[0].content }}",
    },
}
USER = [{"role": "user", "content": "w3"}]
SILENT = [{"role": "user", "content": ""}]  # for templates that show no message


@pytest.fixture
def load(tmp_path):
    """Load a tiny folder with some files added, replaced or, given None, left out."""

    def load(files=None, **settings):
        for name, content in (FILES | (files or {})).items():
            if content is not None:
                text = content if isinstance(content, str) else json.dumps(content)
                (tmp_path / name).write_text(text)
        return ServedModel(Settings(model=str(tmp_path), **settings))

    return load


def chat_prompt(model, messages=SILENT, **fields):
    return asyncio.run(model.chat_prompt(ChatBody(messages=messages, **fields), ""))[1]


def render(source, messages=SILENT):
    return ChatTemplate(source, {"eos_token": "</s>"}).render(plain_messages(messages), {})


def text_prompt(model, text, **fields):
    return asyncio.run(model.prompts_of([text], "prompt", **fields))[0]


def params(model, **fields):
    asked = {"prompt_field": "prompt", "top_logprobs": None, "prompt_top_logprobs": None}
    job = Job(options=Options(**fields), prompts=[[3]], stream=False, **asked)
    return model.sampling.resolve(job, 100)[0]


def test_a_prompt_has_one_bos_whoever_adds_it(load):
    model = load()
    assert chat_prompt(model, USER) == chat_prompt(model, USER, add_special_tokens=True) == [0, 3]
    assert text_prompt(model, "w3") == text_prompt(model, "<s>w3") == [0, 3]
    assert text_prompt(model, "w3", add_special_tokens=False) == [3]


def test_a_token_that_only_the_tokenizers_config_adds_is_used(load):
    added = {"0": {"content": "<s>"}, "12": {"content": "<end>", "special": True}}
    model = load(
        {
            "config.json": FILES["config.json"] | {"vocab_size": 16},
            "tokenizer_config.json": {"eos_token": "<end>", "added_tokens_decoder": added},
        }
    )
    assert text_prompt(model, "w3<end>") == [0, 3, 12]
    assert model.tokenizer.vocabulary.decode([3, 12]) == "w3<end>"
    assert 12 in params(model).stop_ids


def test_truncation_in_the_tokenizer_file_does_not_cut_a_prompt(load):
    assert text_prompt(load(), "w3 w4 w5 w6") == [0, 3, 4, 5, 6]


def test_text_with_a_token_that_the_model_lacks_is_refused(load):
    with pytest.raises(ApiError, match="token id 11"):
        text_prompt(load(), "w11")


def test_the_event_loop_runs_while_a_prompt_is_tokenized(load, monkeypatch):
    model, loop_ran = load(), threading.Event()
    monkeypatch.setattr(model.tokenizer, "encode", lambda *_, **__: [3 if loop_ran.wait(10) else 4])

    async def tokenize():
        asyncio.get_running_loop().call_soon(loop_ran.set)
        return await model.prompts_of(["w3"], "prompt")

    assert asyncio.run(tokenize()) == [[3]]


def test_the_template_comes_from_the_flag_then_its_own_file_then_the_config(load, tmp_path):
    named = [{"name": "rag", "template": "w9"}, {"name": "default", "template": "w4"}]
    assert chat_prompt(load({"tokenizer_config.json": {"chat_template": named}})) == [4]
    assert chat_prompt(load({"chat_template.jinja": "w5"})) == [5]
    assert chat_prompt(load({"mine.txt": "w6"}, chat_template=str(tmp_path / "mine.txt"))) == [6]
    model = load(chat_template="{{ word }}")
    assert chat_prompt(model, chat_template_kwargs={"word": "w7"}) == [7]


def test_a_template_named_tool_use_serves_the_requests_that_have_tools(load):
    named = [
        {"name": "default", "template": "w4"},
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
    ]
    model = load({"tokenizer_config.json": {"chat_template": named}})
    assert chat_prompt(model) == [4]
    assert chat_prompt(model, tools=[Tool(function=Function("w5"))]) == [5]


def test_documents_and_reasoning_effort_reach_a_template_that_reads_them(load):
    model = load(chat_template="{{ documents[0].text }} {{ 'w4' if enable_thinking else 'w5' }}")
    assert chat_prompt(model, documents=[{"text": "w3"}], reasoning_effort="low") == [3, 4]
    assert chat_prompt(model, documents=[{"text": "w3"}], reasoning_effort="none") == [3, 5]


def test_a_whole_text_is_decoded_without_the_space_that_encoding_added(load):
    model = load()
    assert model.tokenizer.vocabulary.decode([3, 4]) == "w3 w4"


def test_a_model_with_no_template_serves_only_completions(load):
    model = load({"tokenizer_config.json": None})
    assert text_prompt(model, "w3") == [0, 3]
    with pytest.raises(ApiError, match="--chat-template"):
        chat_prompt(model)


def test_the_tokenizer_can_come_from_another_folder(load, smollm2_folder):
    model = load({"tokenizer.json": None}, tokenizer=str(smollm2_folder))
    assert text_prompt(model, "<|im_end|>") == [2]


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"tokenizer.json": None}, {}, "has no tokenizer.json.* --tokenizer"),
        ({"tokenizer.json": {"model": 5}}, {}, "not a valid tokenizer"),
        ({}, {"chat_template": "missing.jinja"}, "neither a file nor"),
        ({}, {"chat_template": "{% if %}"}, "not valid Jinja"),
        ({}, {"tool_call_parser": "jamba"}, "--tool-call-parser cannot be 'jamba'.* hermes"),
        ({}, {"reasoning_parser": "granite"}, "--reasoning-parser cannot be 'granite'.* qwen3"),
        ({"generation_config.json": {"top_p": 7}}, {}, "--generation-config none"),
        ({"generation_config.json": {"eos_token_id": "end"}}, {}, "eos_token_id"),
    ],
)
def test_a_bad_folder_or_flag_is_explained_at_start(load, files, settings, message):
    with pytest.raises(SluiceError, match=message):
        load(files, **settings)


def test_every_eos_id_stops_and_ignore_eos_overrides_them_all(load):
    assert params(load()).stop_ids == (1, 7)
    model = load({"generation_config.json": {"eos_token_id": [5, 6]}}, generation_config="none")
    assert params(model).stop_ids == (1, 5, 6)
    assert params(model, ignore_eos=True).stop_ids == ()


def test_sampling_defaults_are_applied_and_logged_and_can_be_overridden(load, caplog):
    caplog.set_level(logging.INFO)
    config = {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.1, "typical_p": 0.9}
    config |= {"max_new_tokens": 20}
    model = load({"generation_config.json": config})
    assert (params(model).temperature, params(model).top_k) == (0.5, 4)
    assert (params(model, temperature=0).temperature, params(model, top_k=0).top_k) == (0, 0)
    applied, warning = caplog.messages
    assert "temperature=0.5, top_k=4" in applied
    assert "typical_p=0.9" in warning
    assert (params(model).repetition_penalty, params(model).max_tokens) == (1.1, 20)
    assert params(model, repetition_penalty=1, max_tokens=30).max_tokens == 30
    assert params(load(generation_config="none")).temperature == 1


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}{{ eos_token }}{% endgeneration %}", "</s>"),
        ("  {% if tools is none %}\nplain{% endif %}", "plain"),
        ("{{ strftime_now('%C') }}", datetime.now().strftime("%C")),
    ],
)
def test_templates_have_what_transformers_gives_them(source, text):
    assert render(source) == text


@pytest.mark.parametrize("empty", [{}, {"arguments": None}, {"arguments": ""}])
def test_a_call_may_have_no_arguments_and_its_result_no_content(empty):
    source = "{{ messages[0].tool_calls[0].function.arguments | tojson }}{{ messages[1].content }}"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"} | empty}]}
    assert render(source, [call, {"role": "tool", "content": None}]) == "{}"


def test_a_template_sees_the_arguments_of_a_tool_call_as_an_object():
    message = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
    template = "{{ messages[0].tool_calls[0].function.arguments.city }}"
    assert render(template, [message]) == "Oslo"
    adding = "{{ '>' + messages[0].tool_calls[0].function.arguments }}"
    assert render(adding, [message]) == '>{"city": "Oslo"}'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_raises_or_reaches_past_the_sandbox_gives_400(source, message):
    with pytest.raises(ApiError, match=message) as caught:
        render(source)
    assert caught.value.status == 400


@pytest.mark.parametrize("unit", ["a", "a-", " \u3000", "-\x1c", "漢"])
def test_a_word_that_would_fill_the_memory_is_refused_untokenized(smollm2_folder, unit):
    model = ServedModel(Settings(model=str(smollm2_folder)))
    model.tokenizer.encode = lambda text, add_special_tokens: [5]
    word = unit * (2**21 // len(unit.encode()) + 1)
    with pytest.raises(ApiError, match="2097152 bytes"):
        model.encode(f"So, {word}.", "prompt", add_special_tokens=False)
    assert model.encode(f"{word[9:]}x y{word[9:]}", "prompt", add_special_tokens=False) == [5]


def test_to_a_sentencepiece_tokenizer_a_whole_text_counts_as_one_word(load):
    with pytest.raises(ApiError, match="2097152 bytes"):
        load().encode("w3 " * 2**20, "prompt", add_special_tokens=False)


def test_the_operators_defaults_beat_the_models_and_a_request_beats_both(load):
    files = {"generation_config.json": {"do_sample": False, "top_k": 3, "top_p": 0.5}}
    overrides = {"temperature": 0.25, "top_k": 4, "eos_token_id": 5}
    model = load(files, override_generation_config=overrides)
    given = params(model)
    assert (given.temperature, given.top_k, given.top_p) == (0.25, 4, 0.5)
    assert given.stop_ids == (1, 5, 7) and params(model, top_k=2).top_k == 2
    assert params(load(files, override_generation_config={"do_sample": True})).temperature == 1
    alone = load(files, generation_config="none", override_generation_config=overrides)
    assert (params(alone).top_k, params(alone).top_p) == (4, 1)


def test_max_new_tokens_is_a_cap_only_if_the_operator_gave_it(load, tmp_path):
    files = {"generation_config.json": {"max_new_tokens": 5}}
    assert params(load(files), max_tokens=9).max_tokens == 9
    assert params(load(files, generation_config=str(tmp_path)), max_tokens=9).max_tokens == 5
    capped = load(files, override_generation_config={"max_new_tokens": 6})
    assert [params(capped, max_tokens=n).max_tokens for n in (None, 2, 9)] == [6, 2, 6]
    with pytest.raises(ApiError, match="6 tokens"):
        params(capped, min_tokens=7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"override_generation_config": {"temperture": 1}}, "sets temperture, which"),
        ({"override_generation_config": {"top_p": 2}}, "not valid.*top_p"),
        ({"generation_config": "atuo"}, "--generation-config cannot be 'atuo'"),
        ({"hf_overrides": {"eos_token_id": "a"}}, "eos_token_id .* not valid"),
    ],
)
def test_a_default_that_cannot_be_applied_stops_the_start(load, settings, message):
    with pytest.raises(SluiceError, match=message):
        load(**settings)


def test_the_servers_seed_fixes_the_sequence_of_seeds_that_unseeded_requests_get(load):
    def seeds(model):
        return [params(model).seed for _ in range(3)]

    first, probed = seeds(load(seed=0)), load(seed=0)
    assert params(probed, seed=5).seed == 5 and params(probed, temperature=0).temperature == 0
    assert seeds(probed) == first
    assert len({*first, *seeds(load(seed=1)), *seeds(load()), *seeds(load())}) == 12


def test_each_served_name_is_accepted_and_the_first_is_the_models(load):
    model = load(served_model_name=["a", "b/"])
    for name in ("a", "b", "b/"):
        assert asyncio.run(model.find_adapter(name)) is None
    with pytest.raises(ApiError, match="This server has 'a', 'b/'"):
        asyncio.run(model.find_adapter("c"))
    assert model.name == "a"


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        (slice(-3, None), [0, 5, 6]),
        (slice(3), [0, 3, 4]),
        (slice(-1, None), [0]),
        (slice(-9, None), [0, 3, 4, 5, 6]),
    ],
)
def test_a_truncated_text_keeps_its_bos_and_token_ids_are_only_cut(load, kept, expected):
    model, whole = load(), [0, 3, 4, 5, 6]
    assert asyncio.run(model.prompts_of(["w3 w4 w5 w6"], "prompt", kept=kept)) == [expected]
    assert asyncio.run(model.prompts_of([whole], "prompt", kept=kept)) == [whole[kept]]
    assert model.tokenizer.without_added(expected) == expected[1:]
