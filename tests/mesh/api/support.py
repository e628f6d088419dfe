"""What the API's tests through real servers share."""

import json
import shutil

import httpx
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import DATA
from tests.tiny_models import COMMON, CONFIGS, tiny_tensors

SCORES = json.loads((DATA / "scores.json").read_text())
HERMES = "--chat-template", DATA / "hermes.jinja"
THINKING = "{{ '<think>' if enable_thinking else '<think></think>' }}"
HERMES_THINKING = "--chat-template", HERMES[1].read_text() + THINKING
ON_THE_CPU = "--device", "cpu"  # which computes in fp32, as transformers did
P = list(range(1000, 1200))
EOS = 2


def close_to(logprobs):
    return pytest.approx(logprobs, abs=5e-3)


def write_wide_model(folder, smollm2_folder):
    """Two tiny random layers with SmolLM2's tokenizer and context: fast, and says anything."""
    embedding = np.random.RandomState(0).normal(0, 0.2, (49152, 64)).astype("f4")
    tensors = tiny_tensors("qwen2") | {"model.embed_tokens.weight": embedding}
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size": 49152, "max_position_embeddings": 8192, "eos_token_id": EOS}
    (folder / "config.json").write_text(json.dumps(COMMON | CONFIGS["qwen2"] | sizes))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2_folder / name, folder / name)
    return folder


def call(server, method, path, **options):
    reply = httpx.request(method, server.url + path, timeout=240, trust_env=False, **options)
    assert reply.status_code == 200, reply.text
    return reply


def post(server, path, **body):
    return call(server, "POST", path, json=body).json()


def complete(server, **body):
    return post(server, "/v1/completions", return_token_ids=True, **body)


def check_draws(outputs, mode):
    """Each output is (tokens, logprobs), drawn from SCORES["prompt"] at 0.6 with a top-p of 0.8."""
    column = ["raw", "temperature", "processed"].index(mode)
    for tokens, logprobs in outputs:
        paths = [" ".join(map(str, tokens[: count + 1])) for count in range(len(tokens))]
        assert logprobs == close_to([SCORES["draws"][path][column] for path in paths])
    assert len({tuple(tokens) for tokens, _ in outputs}) > 1
