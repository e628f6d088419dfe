"""Texts and token lists that fit in a body, but would take far more memory than it."""

import pytest

from sluice.services.gateway.http import limits
from tests.services.gateway.api.test_requests import error_of

DIGITS = "1" * (limits.MAX_TEXT_TOKENS + 1)  # a token each


@pytest.mark.parametrize(
    ("path", "field", "body"),
    [
        ("/tokenize", "prompt", {"prompt": DIGITS}),
        ("/v1/completions", "prompt", {"prompt": DIGITS, "truncate_prompt_tokens": 5}),
        ("/detokenize", "tokens", {"tokens": [46778] * 2**19}),
        ("/tokenize", "messages", {"messages": [{}] * (limits.MAX_MESSAGES + 1)}),
    ],
    ids=["tokenize", "truncate", "detokenize", "messages"],
)
def test_past_a_limit_it_is_refused_with_the_limit(gateway, path, field, body):
    error = error_of(gateway.http.post(path, json=body), 400)
    stated = limits.MAX_TEXT_TOKENS, limits.MAX_DETOKENIZED_BYTES, limits.MAX_MESSAGES
    assert error["param"] == field
    assert any(str(limit) in error["message"] for limit in stated)


def test_a_text_of_the_most_tokens_is_truncated(gateway, scheduler, encode):
    prompt = DIGITS[2:100] + " the" + DIGITS[100:]  # in two words, as one may not be so long
    gateway.complete(prompt=prompt, truncate_prompt_tokens=2).raise_for_status()
    assert scheduler.submitted().prompt == encode("11")
