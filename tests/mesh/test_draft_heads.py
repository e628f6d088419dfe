"""A draft head in a real server, over two ranks."""

from tests.draft_heads import PROMPT, add_mtp
from tests.rig.client import Client
from tests.rig.mesh import variables
from tests.rig.repetitive import write_repetitive_family
from tests.server import serving
from tests.support import wait_for


def test_two_ranks_draft_with_a_hybrids_mtp_head_and_keep_the_bits(tmp_path):
    model = add_mtp("qwen3_5_moe", write_repetitive_family("qwen3_5_moe", tmp_path))
    flags = "-tp", "2", "--speculative-config.method", "qwen3_5_mtp"
    with serving(model, *flags, env=variables()) as server:
        http = Client(server.url).http
        body = {"prompt": PROMPT, "max_tokens": 60, "temperature": 30, "seed": 1, "n": 2}
        body |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        for choice in http.post("/v1/completions", json=body).json()["choices"]:
            again = {"prompt": PROMPT + choice["token_ids"], "max_tokens": 1, "echo": True}
            scored = http.post("/v1/completions", json=again | {"logprobs": 0}).json()
            logprobs = scored["choices"][0]["logprobs"]["token_logprobs"][len(PROMPT) : -1]
            assert logprobs == choice["logprobs"]["token_logprobs"]
        kept = "vllm:spec_decode_num_accepted_tokens_total"
        wait_for(lambda: server.metric(kept) > 20, "drafts that were right", 10)
        assert "drew different tokens" not in server.log()
