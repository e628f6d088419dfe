"""Tokenizers whose added and special tokens are spread over their files in each known way.

tests/data/make_folders.py stores what transformers makes of them.
"""

import json

LETTERS = "<>/_abcdefghijklmnopqrstuvwxyz "
VOCAB = {piece: n for n, piece in enumerate(["<s>", "</s>", "<in>", *LETTERS])}
FIRST = len(VOCAB)
TEXT = "a <s> b </s> <in> c <own> <new> d <two> <pad> e <img>"
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def token(content, **flags):
    return {"content": content, "special": True} | FLAGS | flags


OWN = {0: token("<s>"), 1: token("</s>"), FIRST: token("<own>", special=False)}
DECODER = {"added_tokens_decoder": {str(n): own for n, own in OWN.items()}}
CASES = {
    "added_tokens.json": {ADDED: {"<two>": FIRST + 2, "<new>": FIRST + 1, "<own>": FIRST}},
    "added_tokens.json with a gap": {ADDED: {"<new>": FIRST + 5}},
    "added_tokens.json with a taken id": {ADDED: {"<new>": FIRST, "<two>": FIRST + 1}},
    "added_tokens.json with a named token": {
        ADDED: {"<new>": FIRST + 1, "<pad>": FIRST + 2},
        MAP: {"pad_token": "<pad>"},
    },
    "added_tokens.json under a decoder": {ADDED: {"<new>": FIRST + 1}, CONFIG: DECODER},
    "a decoder with more tokens and other flags": {
        CONFIG: {
            "added_tokens_decoder": DECODER["added_tokens_decoder"]
            | {"1": token("</s>", lstrip=True), str(FIRST + 3): token("<new>", rstrip=True)}
        }
    },
    "names only in the map": {
        MAP: {"pad_token": {"content": "<pad>", "lstrip": True}, "eos_token": "<new>"}
    },
    "the map over an older config": {MAP: {"eos_token": "<in>"}, CONFIG: {"eos_token": "</s>"}},
    "a newer config over the map": {
        MAP: {"eos_token": "<in>", "additional_special_tokens": ["<new>"]},
        CONFIG: DECODER | {"eos_token": "</s>"},
    },
    "a name that the config clears": {
        MAP: {"bos_token": "<s>"},
        CONFIG: DECODER | {"bos_token": None},
    },
    "additional tokens in the map": {MAP: {"additional_special_tokens": ["<two>", "<new>"]}},
    "additional tokens in the config": {
        CONFIG: DECODER | {"additional_special_tokens": ["<two>", "<in>"], "pad_token": "<pad>"}
    },
    "extra tokens by name": {CONFIG: {"extra_special_tokens": {"image_token": "<img>"}}},
    "extra tokens in a list": {CONFIG: {"extra_special_tokens": ["<img>", "<new>"]}},
    "a plain added token as the EOS": {CONFIG: {"eos_token": "<own>"}},
}
NAMED = [{"name": "default", "template": "config"}, {"name": "tool_use", "template": "tools"}]
TEMPLATE_CASES = {
    "the config over chat_template.json": {
        CONFIG: {"chat_template": "config"},
        "chat_template.json": {"chat_template": "processor"},
    },
    "a Jinja file over all of the config's": {
        CONFIG: {"chat_template": NAMED},
        "chat_template.jinja": "file",
    },
    "two Jinja files": {
        "chat_template.jinja": "file",
        "additional_chat_templates/tool_use.jinja": "tools",
    },
    "a list": {CONFIG: {"chat_template": NAMED}},
    "a mapping": {CONFIG: {"chat_template": {"default": "config", "tool_use": "tools"}}},
}


def write_tokenizer(folder, files):
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n} | own for n, own in OWN.items()],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": VOCAB, "merges": []},
    }
    for name, content in ({"tokenizer.json": spec} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
