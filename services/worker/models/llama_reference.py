"""A Llama checkpoint's forward pass in NumPy, in fp32, with no cache and none of our ops.

The self-check and the tests hold the kernels to it. The head is tied, and the rope is plain.
"""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy bf16)
import numpy as np
from safetensors.numpy import load_file


class LlamaReference:
    """Gives the logprobs that a checkpoint should."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = load_file(folder / "model.safetensors")

    def logprobs(self, prompt: list[int], output: list[int]) -> np.ndarray:
        """Return the logprob of each token of the output."""
        return self.distributions(prompt, output)[np.arange(len(output)), output]

    def distributions(self, prompt: list[int], output: list[int]) -> np.ndarray:
        """Return the whole vocabulary's logprobs at each position of the output."""
        tokens, embedding = prompt + output[:-1], self._weight("model.embed_tokens")
        x = embedding[tokens]
        for layer in (f"model.layers.{n}" for n in range(self.config["num_hidden_layers"])):
            x = x + self._attend(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self._linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
        return _log_softmax(self._norm(x[len(prompt) - 1 :], "model.norm") @ embedding.T)

    def _attend(self, x: np.ndarray, name: str) -> np.ndarray:
        count, heads = len(x), self.config["num_attention_heads"]
        width = self.config["hidden_size"] // heads
        periods = self.config["rope_theta"] ** (np.arange(0, width, 2) / width)
        angles = np.arange(count)[:, None] / periods
        cos, sin = np.cos(angles).astype("f4"), np.sin(angles).astype("f4")

        def by_head(part: str) -> np.ndarray:
            y = self._linear(x, f"{name}.{part}_proj").reshape(count, -1, width).swapaxes(0, 1)
            return y.repeat(heads // len(y), 0)

        def rotate(y: np.ndarray) -> np.ndarray:
            low, high = np.split(y, 2, -1)
            return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

        scores = rotate(by_head("q")) @ rotate(by_head("k")).mT / width**0.5
        scores += np.triu(np.full((count, count), -np.inf, "f4"), 1)
        mixed = np.exp(_log_softmax(scores)) @ by_head("v")
        return self._linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{name}.o_proj")

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self.config["rms_norm_eps"]) * self._weight(name)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._weight(name).T

    def _weight(self, name: str) -> np.ndarray:
        return self.weights[f"{name}.weight"].astype(np.float32)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
