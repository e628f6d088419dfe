import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.text.detokenizer import Detokenizer, StopMatcher
from sluice.services.gateway.text.vocabulary import Vocabulary
from sluice.shared.errors import SluiceError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
SENTENCEPIECE = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ],
}


def detokenize(token_bytes, tokens):
    detokenizer = Detokenizer(token_bytes)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=12))
def test_any_tokens_decode_as_the_tokenizers_library_has_them(tokenizer, tokens):
    vocabulary, library = tokenizer.vocabulary, tokenizer._backend
    assert detokenize(vocabulary.token_bytes, tokens) == library.decode(tokens, False)
    assert detokenize(vocabulary.bytes_without_special, tokens) == library.decode(tokens, True)


@seeded
@given(st.text(), st.sets(st.integers(0, 40)))
def test_text_split_at_any_bytes_comes_back_whole(text, cuts):
    data = text.encode()
    pieces = [data[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    assert detokenize(pieces, range(len(pieces))) == text


@pytest.mark.parametrize(
    ("decoder", "pieces", "text"),
    [
        (SENTENCEPIECE, ["▁Hi", "▁", "<0xF0>", "<0x9F>", "<0xA6>", "<0x8A>"], " Hi 🦊"),
        ({"type": "Metaspace", "replacement": "▁"}, ["▁w3", "▁w4", "<0x41>"], " w3 w4<0x41>"),
        (None, ["a", "b"], " a b"),
    ],
)
@pytest.mark.parametrize("unigram", [False, True])
def test_a_first_space_is_kept_and_unknown_ids_are_empty(decoder, pieces, text, unigram):
    vocab = [[p, 0.0] for p in pieces] if unigram else {p: at for at, p in enumerate(pieces)}
    vocabulary = Vocabulary({"decoder": decoder, "model": {"vocab": vocab}}, size=10)
    assert detokenize(vocabulary.token_bytes, range(10)) == text


def test_an_added_token_is_literal_and_hidden_only_if_special():
    added = [
        {"id": 0, "content": "<é>", "special": False},
        {"id": 1, "content": "<s>", "special": True},
        {"id": 2, "content": "<past the model>", "special": True},
    ]
    spec = {"decoder": {"type": "ByteLevel"}, "model": {"vocab": {}}, "added_tokens": added}
    vocabulary = Vocabulary(spec, size=2)
    assert vocabulary.token_bytes == ["<é>".encode(), b"<s>"]
    assert vocabulary.bytes_without_special == ["<é>".encode(), b""]


def test_a_decoder_that_needs_context_is_refused():
    with pytest.raises(SluiceError, match="WordPiece"):
        Vocabulary({"decoder": {"type": "WordPiece"}, "model": {"vocab": {}}}, size=1)


@seeded
@given(
    st.lists(st.text("ab🦊", max_size=3), max_size=10),
    st.lists(st.text("ab🦊", min_size=1, max_size=4), max_size=3),
)
def test_all_text_is_sent_but_a_stop_string_and_what_may_begin_one(pieces, stops):
    matcher, text, sent = StopMatcher(stops), "", ""
    for piece in pieces:
        text += piece
        sent += matcher.add(piece)
        spans = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
        assert bool(matcher.matched) == bool(spans)
        if spans:
            assert sent + matcher.flush() == text[: min(spans)[1]]
            return
        held = max([n for s in stops for n in range(len(s)) if text.endswith(s[:n])], default=0)
        assert sent == text[: len(text) - held]
    assert sent + matcher.flush() == text


@seeded
@given(
    st.lists(st.text("abc", max_size=3), max_size=10),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=4),
    st.booleans(),
)
def test_any_split_of_a_text_stops_where_the_whole_does(pieces, stops, keep_match):
    def run(pieces):
        matcher, sent = StopMatcher(stops, keep_match=keep_match), ""
        for piece in pieces:
            if not matcher.matched:
                sent += matcher.add(piece)
        return sent + matcher.flush(), matcher.matched

    assert run(pieces) == run(["".join(pieces)])
