"""What the tests of routed experts share: transformers' choices, and a check against them."""

import json
from pathlib import Path

import numpy as np

from tests.tiny_models import PROMPTS

DATA = Path(__file__).with_name("data")
ROUTES = json.loads((DATA / "routed_experts.json").read_text())
GOLDENS = json.loads((DATA / "tiny_models.json").read_text())
PROMPT = PROMPTS[-1]


def experts_of(worker, deltas):
    routes = worker.lifecycle.runner.rows.bounds.routes
    data = b"".join(one.prefix + one.experts for delta in deltas for one in delta.extras)
    return np.frombuffer(data, routes.dtype).reshape(-1, routes.layers, routes.chosen)


def assert_as_transformers(name, tokens, experts, start=0):
    """Check a greedy output of PROMPT, and its experts [tokens, layers, chosen] from `start` on."""
    assert tokens == GOLDENS[name][-1]["output_ids"][: len(tokens)]
    expected = np.zeros((len(PROMPT) + len(tokens) - 1, *experts.shape[1:]), int)
    for layer, chosen in ROUTES[name].items():
        expected[:, int(layer)] = chosen[: len(expected)]
    np.testing.assert_array_equal(np.sort(experts), expected[start:])
