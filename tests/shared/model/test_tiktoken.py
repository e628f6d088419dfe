"""Kimi's tokenizer, from its ranks alone. The expected pieces are those of the tiktoken library."""

import base64
import json

import pytest

from sluice.services.gateway.text.tokenizer import Tokenizer
from sluice.shared.errors import SluiceError
from sluice.shared.grammar.matcher import grammar_tokenizer
from sluice.shared.model.folder import read_tokenizer

# The first few would join across a boundary of the splitting rule, if it had none there.
MERGED = ["oW", "34", b"a\xe4", "lo", "12", "123", "'S", "d'S", b"\xe4\xb8", "中", "中中", "\n\n"]
PIECES = [bytes([byte]) for byte in range(256)]
PIECES += [piece if isinstance(piece, bytes) else piece.encode() for piece in MERGED]
SPECIAL = {len(PIECES): "[BOS]", len(PIECES) + 1: "[EOS]", len(PIECES) + 5: "<|im_end|>"}
SIZE = len(PIECES) + 8


def write_ranks(folder, pieces=PIECES, module="tokenization_kimi"):
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / f"{module}.py").write_text("raise SystemExit('the code of a model was run')")
    config = {
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": t, "special": True} for n, t in SPECIAL.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "pieces",
    [
        ["lo", "W", "lo", "d'S"],
        ["123", "4", " ", "34"],
        ["a", "中中", "中", "!", "\n\n"],
        ["[BOS]", "a", "<|im_end|>"],
    ],
    ids="".join,
)
def test_a_text_gets_tiktokens_ids_and_comes_back(tmp_path, pieces):
    tokenizer, text = Tokenizer(write_ranks(tmp_path), SIZE), "".join(pieces)
    special = {token: number for number, token in SPECIAL.items()}
    ids = [special.get(piece) or PIECES.index(piece.encode()) for piece in pieces]
    assert tokenizer.encode(text, add_special_tokens=True) == ids
    assert tokenizer.vocabulary.decode(ids) == text
    assert tokenizer.eos_id == special["[EOS]"]


def test_grammars_can_use_it(tmp_path):
    assert grammar_tokenizer(write_ranks(tmp_path), tmp_path, SIZE).vocab_size == SIZE


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"module": "tokenization_other"}, "has no tokenizer.json"),
        ({"pieces": [*PIECES, b"a"]}, r"tiktoken\.model .*gaps or repeats"),
        ({"pieces": [*PIECES, b"new"]}, r"tiktoken\.model .*do not follow its"),
    ],
)
def test_ranks_with_an_unknown_rule_or_other_ids_are_refused(tmp_path, options, cause):
    with pytest.raises(SluiceError, match=cause):
        read_tokenizer(write_ranks(tmp_path, **options))
