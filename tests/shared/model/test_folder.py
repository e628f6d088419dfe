"""A folder's tokens and chat templates are those that transformers reads from it."""

import json

import pytest

from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.grammar.matcher import grammar_tokenizer
from sluice.shared.model import folder
from tests.saved_tokenizers import ADDED, CASES, FIRST, TEMPLATE_CASES, TEXT, write_tokenizer
from tests.services.worker.byte_tokenizer import TOKEN_BYTES, write_byte_tokenizer
from tests.support import DATA

TRANSFORMERS = json.loads((DATA / "folders.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_tokens_have_transformers_ids_names_and_flags(tmp_path, case):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, CASES[case]), FIRST + 8)
    added = folder.read_tokenizer(tmp_path)["added_tokens"]
    assert {
        "ids": tokenizer.encode(TEXT, add_special_tokens=True),
        "added": {token["content"]: token["id"] for token in added},
        "special": [token["id"] for token in added if token["special"]],
        "named": folder.read_special_tokens(tmp_path),
    } == TRANSFORMERS[case]


def test_a_grammar_knows_a_token_that_only_added_tokens_json_has(tmp_path):
    new = len(TOKEN_BYTES)
    (write_byte_tokenizer(tmp_path) / ADDED).write_text(json.dumps({"<tool>": new}))
    assert grammar_tokenizer(tmp_path, tmp_path, new + 8).decode_str([new]) == "<tool>"


@pytest.mark.parametrize("case", TEMPLATE_CASES)
def test_the_chat_templates_are_transformers(tmp_path, case):
    write_tokenizer(tmp_path, TEMPLATE_CASES[case])
    assert folder.read_chat_templates(tmp_path) == TRANSFORMERS[case]


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    write_tokenizer(tmp_path, {"chat_template.json": {"chat_template": "processor"}})
    assert folder.read_chat_templates(tmp_path) == {"default": "processor"}
