"""A byte-level tokenizer that grammars can use. It lacks most of the tiny models' ids."""

import json

EOS_IDS = (1, 2)  # from config.json, and from tokenizer_config.json
SPECIAL = ["<s>", "</s>", "<end>"]
MERGES = [(a, b) for a in "aet1" for b in "bns2"] + [('"', ":"), ('"', ","), ("{", '"')]
TOKEN_BYTES = [
    *(b"" for _ in SPECIAL),
    *(bytes([byte]) for byte in range(256)),
    *("".join(pair).encode() for pair in MERGES),
]


def write_byte_tokenizer(folder):
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    spelling = {byte: 0x100 + index for index, byte in enumerate(unprintable)}
    pieces = SPECIAL + [data.decode("latin-1").translate(spelling) for data in TOKEN_BYTES[3:]]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {
        "version": "1.0",
        "added_tokens": [
            flags | {"id": token, "content": piece, "special": True}
            for token, piece in enumerate(SPECIAL)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {p: n for n, p in enumerate(pieces)}, "merges": MERGES},
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    return folder


def text_of(tokens):
    """Decode tokens. Fails on an id that only the model has."""
    return b"".join(TOKEN_BYTES[token] for token in tokens).decode()
