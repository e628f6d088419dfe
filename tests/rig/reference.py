"""Versions of a tiny Llama, and a forward pass for them that has no cache and none of our code."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file

from tests.rig import adapters, hybrid_reference
from tests.tiny_models import COMMON, tensor_shapes, write_tiny_model

CONFIG = COMMON | {"model_type": "llama", "max_position_embeddings": 2048}
TOLERANCE = 2e-3


@functools.cache
def tensors_of(seed):
    if isinstance(seed, tuple):
        return adapters.merged(tensors_of(seed[0]), seed[1])
    rng = np.random.RandomState(seed)
    return {
        name: rng.normal(*((1, 0.3) if "norm" in name else (0, 0.2)), shape).astype("f4")
        for name, shape in tensor_shapes(CONFIG).items()
    }


def write_checkpoint(folder, seed, tensors=None, hybrid=False, **config):
    write_tiny_model("llama", folder)  # for its tokenizer
    if hybrid:
        config, tensors = hybrid_reference.CONFIG | config, hybrid_reference.tensors_of(seed)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    save_file(tensors or tensors_of(seed), folder / "model.safetensors")
    return folder


def logprobs_after(seed, tokens, first, kept=()):
    """The distribution of the next token after each of `tokens[first:]`.

    `kept` has (seed, count) for the leading tokens that other weights ran, oldest first.
    """
    heads, count = CONFIG["num_attention_heads"], len(tokens)
    width = CONFIG["hidden_size"] // heads
    angles = np.arange(count)[:, None] / 1e4 ** (np.arange(0, width, 2) / width)
    cos, sin = np.cos(angles, dtype="f4"), np.sin(angles, dtype="f4")
    mask = np.triu(np.full((count, count), -np.inf, "f4"), 1)

    def apply(function, x, name):
        result, skipped = function(x, tensors_of(seed)[f"{name}.weight"]), count - len(x)
        for older, end in reversed(kept):
            some = slice(max(end - skipped, 0))
            result[some] = function(x[some], tensors_of(older)[f"{name}.weight"])
        return result

    def norm(x, name):
        return apply(np.multiply, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), name)

    def linear(x, name):
        return apply(lambda x, weight: x @ weight.T, x, name)

    def split(x):
        x = x.reshape(count, -1, width).transpose(1, 0, 2)
        return x.repeat(heads // len(x), 0)

    def rotate(x):
        low, high = np.split(x, 2, -1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    x = apply(lambda ids, weight: weight[ids], np.array(tokens), "model.embed_tokens")
    for layer in (f"model.layers.{n}" for n in range(CONFIG["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (split(linear(h, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        shares = np.exp(_log_softmax(rotate(q) @ rotate(k).mT / width**0.5 + mask))
        mixed = (shares @ v).transpose(1, 0, 2).reshape(count, -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return _log_softmax(linear(norm(x[first:], "model.norm"), "lm_head"))


def check(output, seed_of, keeps_kv=False, forward=logprobs_after):
    """Hold each greedy token and its logprob to the weights that the reply names for it."""
    starts, kept = [span["start"] for span in output.versions], []
    assert starts[:1] == [0] or not output.tokens, output.versions
    for span, end in zip(output.versions, [*starts[1:], len(output.tokens)], strict=False):
        start = span["start"]
        if start == end:
            continue
        context = output.prompt + output.tokens[: end - 1]
        seed = seed_of(span["version"])
        right = forward(seed, context, len(output.prompt) + start - 1, kept)
        kept += [(seed, len(context))] * keeps_kv
        chosen = right[np.arange(end - start), output.tokens[start:end]]
        error = max(abs(chosen - output.logprobs[start:end]).max(), (right.max(-1) - chosen).max())
        assert error < TOLERANCE, f"tokens {start} to {end} are {error:.3g} from {span['version']}"


class Versions:
    """For a Client that has a `folder`, and the `seeds` of the weights by their versions."""

    hybrid = False  # if its model is that of `hybrid_reference.py`

    def checkpoint(self, seed):
        """Write a seed's checkpoint. It has no tokenizer, so it suits a server with any."""
        self.seeds[f"v{seed}"] = seed
        folder = write_checkpoint(self.folder / f"checkpoint-{seed}", seed, hybrid=self.hybrid)
        (folder / "tokenizer.json").unlink()
        return folder

    def update(self, seed):
        return self.do("weights", model=self.checkpoint(seed), version=f"v{seed}")

    def checked(self, output, keeps_kv=False, adapter=None):
        """Wait for a request's end, and hold it to an uncached run of the weights that it names."""
        forward = hybrid_reference.logprobs_after if self.hybrid else logprobs_after

        def seed_of(version):
            return self.seeds[version] if adapter is None else (self.seeds[version], adapter)

        check(output.result(), seed_of, keeps_kv, forward)
        return output


def _log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
