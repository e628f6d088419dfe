import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.services.gateway.api.logprobs import (
    ChatLogprobs,
    LogprobWriter,
    TokenLogprob,
    TopLogprob,
    scored,
)
from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.http.lazy_json import encode
from sluice.services.gateway.text.vocabulary import label_by_id

SCORED = st.tuples(st.integers(0, 49151), st.floats(allow_nan=False, allow_infinity=False))


def as_objects(vocabulary, as_ids, delta):
    """The slow reference: an object for each token and each of its top logprobs."""

    def entry(token, logprob):
        label = label_by_id(token) if as_ids else vocabulary.label(token)
        return label, logprob, tuple(vocabulary.token_bytes[token])

    content = [
        TokenLogprob(*entry(token, logprob), [TopLogprob(*entry(*other)) for other in best])
        for token, logprob, best in scored(delta.tokens, delta)
    ]
    return ChatLogprobs(content)


def assert_same_json(vocabulary, as_ids, delta):
    written = LogprobWriter(vocabulary, as_ids=as_ids).for_chat(delta)
    assert encode(written) == encode(as_objects(vocabulary, as_ids, delta))


@pytest.mark.parametrize("as_ids", [False, True])
def test_every_token_is_encoded_as_its_objects_would_be(tokenizer, as_ids):
    """The vocabulary has quotes, percent signs, control codes and parts of characters."""
    tokens = list(range(49152))
    delta = OutputDelta(0, [], tokens, [-0.5] * len(tokens), [[(token, -1e-7)] for token in tokens])
    assert_same_json(tokenizer.vocabulary, as_ids, delta)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(SCORED, st.lists(SCORED, max_size=3)), max_size=3), st.booleans())
def test_any_delta_is_encoded_as_its_objects_would_be(tokenizer, positions, with_top):
    delta = OutputDelta(0)
    for (token, logprob), best in positions:
        delta.tokens.append(token)
        delta.logprobs.append(logprob)
        delta.top_logprobs += [best] if with_top else []
    assert_same_json(tokenizer.vocabulary, False, delta)
