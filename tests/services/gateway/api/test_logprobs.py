import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.api.logprobs import LogprobWriter
from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.http.lazy_json import encode

SCORED = st.tuples(st.integers(0, 49151), st.floats(allow_nan=False, allow_infinity=False))


def assert_same_json(writer, piece):
    assert encode(writer.for_chat_encoded(piece)) == encode(writer.for_chat(piece))


@pytest.mark.parametrize("as_ids", [False, True])
def test_every_token_is_encoded_as_its_objects_would_be(tokenizer, as_ids):
    """The vocabulary has quotes, percent signs, control codes and parts of characters."""
    tokens = list(range(49152))
    piece = OutputDelta(0, [], tokens, [-0.5] * len(tokens), [[(token, -1e-7)] for token in tokens])
    assert_same_json(LogprobWriter(tokenizer.vocabulary, as_ids=as_ids), piece)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(SCORED, st.lists(SCORED, max_size=3)), max_size=3), st.booleans())
def test_any_piece_is_encoded_as_its_objects_would_be(tokenizer, positions, alternatives):
    piece = OutputDelta(0)
    for (token, logprob), best in positions:
        piece.tokens.append(token)
        piece.logprobs.append(logprob)
        piece.top_logprobs += [best] if alternatives else []
    assert_same_json(LogprobWriter(tokenizer.vocabulary, as_ids=False), piece)
