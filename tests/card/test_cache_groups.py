"""A hybrid and a windowed model in a real server, on a card or else the CPU: one result, in bits.

Each model has one test, as a server's start compiles every kernel.
"""

import json
import re

import pytest

from tests.rig.cluster import cluster
from tests.rig.mesh import P
from tests.rig.repetitive import write_repetitive_family
from tests.services.worker.byte_tokenizer import write_byte_tokenizer
from tests.support import kill, wait_for

DRAFTS = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
SETTINGS = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 48}
SETTINGS |= {"speculative_config": DRAFTS, "kv_transfer_timeout": 600}
SAMPLED, TOKENS = {"temperature": 1, "seed": 7, "top_k": 50}, 250
BLOCKS = 56  # two requests are admitted, but their outputs do not both fit
LETTERS = "[a-z]{120}"


def bits(output):
    return output.result().tokens, output.logprobs


def scores_of(server, output):
    body = {"prompt": output.prompt + output.tokens, "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = server.do("/v1/completions", **body)["choices"]
    return choice["logprobs"]["token_logprobs"][len(output.prompt) : -1]


def from_each_tier(server):
    assert server.generate(P, 1, cache_salt="tiers").cached == 0

    def is_stored():
        stored = [path for path in server.folder.glob("store/*/*/*") if not path.suffix]
        return len(stored) >= server.blocks("device")["cached"] > len(P) // 16

    wait_for(is_stored, "the store")
    for dropped in ([], ["device"], ["device", "host"]):
        server.wait_until_idle()
        if dropped:
            server.do("cache/clear", tiers=dropped)
        yield (output := server.generate(P, 30, cache_salt="tiers", **SAMPLED))
        assert output.cached == 192, dropped


def in_a_crowd(server, **fields):
    server.do("pause")
    outputs = [server.start(P, TOKENS, cache_salt=str(n % 3), **SAMPLED) for n in range(4)]
    outputs.append(server.start(P[:70], TOKENS, **fields))
    server.do("resume")
    return [output.result() for output in outputs]


def disturbed(server, disturb):
    server.do("pause")
    stream = server.start(P, TOKENS, **SAMPLED)
    with server.in_mid_stream(stream) as replica:
        disturb(replica)
    return stream


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_unified"])
def test_a_seeded_request_has_one_result_whatever_happens(runtime, tmp_path, name):
    model = write_byte_tokenizer(write_repetitive_family(name, tmp_path / "model"))
    settings = SETTINGS | {"device": runtime.device.kind, "kv_store": tmp_path / "store"}
    with cluster(tmp_path, model, num_device_blocks=BLOCKS, **settings) as server:
        tiers = [bits(output) for output in from_each_tier(server)]
        tokens, logprobs = expected = bits(alone := server.generate(P, TOKENS, **SAMPLED))
        assert alone.cached == 0 and len(set(logprobs)) > TOKENS // 2
        assert tiers == [(tokens[:30], logprobs[:30])] * 3
        assert scores_of(server, alone) == logprobs

        grammar = SAMPLED | {"guided_regex": LETTERS, "ignore_eos": False}
        *crowd, guided = in_a_crowd(server, **grammar)
        assert [bits(output) for output in crowd] == [expected] * len(crowd)
        assert re.fullmatch(LETTERS, guided.text)
        assert bits(server.generate(P[:70], TOKENS, cache_salt="alone", **grammar)) == bits(guided)
        for count in ("num_preemptions", "spec_decode_num_accepted_tokens"):
            wait_for(lambda count=count: server.server.metric(f"vllm:{count}_total"), count)

        moved = disturbed(server, lambda replica: kill(server.part(replica, "scheduler")))
        assert bits(moved) == expected and "requests move on" in server.server.log()

        server.wait_until_whole()
        server.do("sleep", level=2)
        server.do("wake")
        woken = server.generate(P, TOKENS, **SAMPLED)
        assert bits(woken) == expected and woken.cached == 192
        assert "Traceback" not in server.server.log()
