"""Other servers' fields that ask for what Sluice does not give."""

import pytest

from tests.services.gateway.api.test_requests import error_of

CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
SGLANG = "/generate", {"input_ids": [5]}
VLLM = "/inference/v1/generate", {"token_ids": [5]}


@pytest.mark.parametrize(
    ("route", "field", "asking", "neutral"),
    [
        (SGLANG, "sampling_logprobs_mode", "support", "selected"),
        (SGLANG, "return_indexer_topk", True, False),
        (SGLANG, "return_entropy", True, False),
        (SGLANG, "max_thinking_tokens", 0, None),
        (SGLANG, "sampling_params.beam_width", 2, 1),
        (SGLANG, "output_mode", "text", "tokens"),
        (VLLM, "sampling_params.trace_decode_token_ids", [5], []),
        (CHAT, "return_sampling_mask", True, False),
        (CHAT, "input_ids", [5], None),
        (CHAT, "thinking", {"type": "disabled"}, None),
        (CHAT, "separate_reasoning", False, True),
    ],
)
def test_a_field_gets_400_by_name_unless_it_asks_for_nothing(
    gateway, route, field, asking, neutral
):
    (path, body), (outer, _, name) = route, field.rpartition(".")

    def post(value):
        given = {outer: {name: value}} if outer else {name: value}
        return gateway.http.post(path, json=body | given)

    error = error_of(post(asking), 400)
    assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    assert post(neutral).status_code == 200
