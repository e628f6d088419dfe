"""The tokenizer that grammars see, where the model and its tokenizer do not quite agree."""

import json

import numpy as np
import pytest
from llguidance import LLMatcher

from sluice.shared.grammar.matcher import GrammarError, compile_grammar, grammar_tokenizer
from tests.services.worker.byte_tokenizer import TOKEN_BYTES, write_byte_tokenizer

SIZE = len(TOKEN_BYTES)
MORE = {f"w{token}": token for token in range(SIZE, 1001)}


def allowed(folder, vocab_size, regex):
    tokenizer = grammar_tokenizer(folder, folder, vocab_size)
    mask = compile_grammar(tokenizer, LLMatcher.grammar_from_regex(regex)).compute_bitmask()
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def change_spec(folder, change):
    spec = json.loads((folder / "tokenizer.json").read_text())
    change(spec)
    (folder / "tokenizer.json").write_text(json.dumps(spec))


@pytest.fixture
def folder(tmp_path):
    return write_byte_tokenizer(tmp_path)


def test_ids_that_only_the_model_has_are_never_allowed(folder):
    assert max(allowed(folder, 1000, "(?s:.*)")) == SIZE - 1


def test_every_eos_id_that_the_tokenizer_has_may_end_a_grammar(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 0, 900, 5000]}))
    assert allowed(folder, 1000, "") == [0, 1, 2]


def test_an_eos_that_only_the_tokenizers_config_adds_ends_a_grammar(folder):
    added = {SIZE: {"content": "<|done|>", "special": True}}
    config = {"eos_token": "<|done|>", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert allowed(folder, 1000, "") == [SIZE]


def test_added_tokens_that_the_model_lacks_are_left_out(folder):
    def add_image(spec):
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": SIZE, "content": "<image>"})

    change_spec(folder, add_image)
    assert allowed(folder, SIZE, "x") == [TOKEN_BYTES.index(b"x")]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "tokenizer.json").unlink(),
        lambda folder: (folder / "tokenizer_config.json").unlink(),
        lambda folder: change_spec(folder, lambda spec: spec.pop("decoder")),
        lambda folder: change_spec(folder, lambda spec: spec.pop("model")),
        lambda folder: change_spec(folder, lambda spec: spec["model"]["vocab"].update(MORE)),
    ],
    ids=["no file", "no EOS", "no decoder", "no model", "ids past the model's"],
)
def test_an_unusable_tokenizer_says_so(folder, damage):
    damage(folder)
    with pytest.raises(GrammarError, match="tokenizer cannot be used with grammars"):
        grammar_tokenizer(folder, folder, 1000)
