"""Versions of a tiny Qwen3.5, and a forward pass for them that has no cache and none of our code.

Its recurrence goes token by token. Its KV blocks are as large as those of `reference.py`'s Llama.
"""

import functools

import numpy as np

from tests.rig import adapters
from tests.tiny_models import COMMON, tensor_shapes

KEY_HEADS, VALUE_HEADS, WIDTH, TAPS = 2, 4, 16, 4
CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * WIDTH
CONFIG = COMMON | {
    "model_type": "qwen3_5_text",
    "max_position_embeddings": 2048,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": WIDTH,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": WIDTH,
    "linear_value_head_dim": WIDTH,
}
HIDDEN, HEADS = CONFIG["hidden_size"], CONFIG["num_attention_heads"]
DELTA_SHAPES = {
    "in_proj_qkv.weight": (CHANNELS, HIDDEN),
    "in_proj_z.weight": (VALUE_HEADS * WIDTH, HIDDEN),
    "in_proj_b.weight": (VALUE_HEADS, HIDDEN),
    "in_proj_a.weight": (VALUE_HEADS, HIDDEN),
    "conv1d.weight": (CHANNELS, 1, TAPS),
    "A_log": (VALUE_HEADS,),
    "dt_bias": (VALUE_HEADS,),
    "norm.weight": (WIDTH,),
    "out_proj.weight": (HIDDEN, VALUE_HEADS * WIDTH),
}


@functools.cache
def tensors_of(seed):
    if isinstance(seed, tuple):
        return adapters.merged(tensors_of(seed[0]), seed[1])
    shapes = tensor_shapes(CONFIG)
    for number, kind in enumerate(CONFIG["layer_types"]):
        layer = f"model.layers.{number}"
        shapes[f"{layer}.self_attn.q_proj.weight"] = 2 * HEADS * WIDTH, HIDDEN
        if kind == "linear_attention":
            shapes = {k: v for k, v in shapes.items() if not k.startswith(f"{layer}.self_attn")}
            shapes |= {f"{layer}.linear_attn.{k}": shape for k, shape in DELTA_SHAPES.items()}
    rng = np.random.RandomState(seed)
    # The state decays slowly, so that a wrong snapshot still shows many tokens later.
    means = {"A_log": -5, "linear_attn.norm.weight": 1}
    return {
        name: rng.normal(sum(m for end, m in means.items() if name.endswith(end)), 0.2, shape)
        .astype("f4")
        for name, shape in shapes.items()
    }  # fmt: skip


def logprobs_after(seed, tokens, first, kept=()):
    """The distribution of the next token after each of `tokens[first:]`."""
    assert not kept
    weights = tensors_of(seed)
    x = weights["model.embed_tokens.weight"][tokens]
    for number, kind in enumerate(CONFIG["layer_types"]):
        prefix = f"model.layers.{number}."
        own = {k.removeprefix(prefix).removesuffix(".weight"): v for k, v in weights.items()}
        mix = _delta_net if kind == "linear_attention" else _attention
        x = x + mix(_norm(x, 1 + own["input_layernorm"]), own)
        h = _norm(x, 1 + own["post_attention_layernorm"])
        inner = _silu(h @ own["mlp.gate_proj"].T) * (h @ own["mlp.up_proj"].T)
        x = x + inner @ own["mlp.down_proj"].T
    logits = _norm(x[first:], 1 + weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    return np.log(_softmax(logits.astype("f8")))


def _attention(x, own):
    count, rotated = len(x), WIDTH // 2
    angles = np.arange(count)[:, None] / 1e4 ** (np.arange(0, rotated, 2) / rotated)
    cos, sin = np.cos(angles, dtype="f4"), np.sin(angles, dtype="f4")

    def project(part, width=WIDTH):
        y = (x @ own[f"self_attn.{part}_proj"].T).reshape(count, -1, width).transpose(1, 0, 2)
        return y.repeat(HEADS // len(y), 0)

    def rotate(y, part):
        y = _norm(y, 1 + own[f"self_attn.{part}_norm"])
        low, high, rest = np.split(y, [rotated // 2, rotated], -1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], -1)

    queries, gates = np.split(project("q", 2 * WIDTH), 2, -1)
    scores = rotate(queries, "q") @ rotate(project("k"), "k").mT / WIDTH**0.5
    shares = _softmax(scores + np.triu(np.full((count, count), -np.inf, "f4"), 1))
    mixed = (shares @ project("v") * _sigmoid(gates)).transpose(1, 0, 2)
    return mixed.reshape(count, -1) @ own["self_attn.o_proj"].T


def _delta_net(x, own):
    count = len(x)
    raw, z, b, a = (x @ own[f"linear_attn.in_proj_{part}"].T for part in ("qkv", "z", "b", "a"))
    raw, taps = np.pad(raw, [(TAPS - 1, 0), (0, 0)]), own["linear_attn.conv1d"][:, 0].T
    mixed = _silu(sum(raw[n : n + count] * tap for n, tap in enumerate(taps)))
    *pair, values = np.split(mixed.reshape(count, -1, WIDTH), [KEY_HEADS, 2 * KEY_HEADS], 1)
    units = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in pair)
    queries, keys = (y.repeat(VALUE_HEADS // KEY_HEADS, 1)[:, :, None] for y in units)
    rates = np.exp(own["linear_attn.A_log"]) * np.logaddexp(0, a + own["linear_attn.dt_bias"])
    decays, strengths = np.exp(-rates)[..., None, None], _sigmoid(b)[..., None, None]
    state, out = np.zeros((VALUE_HEADS, WIDTH, WIDTH), "f4"), np.empty_like(values)
    for t in range(count):
        state *= decays[t]
        state += keys[t].mT * (strengths[t] * (values[t, :, None] - keys[t] @ state))
        out[t] = (queries[t] @ state)[:, 0] / WIDTH**0.5
    gated = _norm(out, own["linear_attn.norm"]).reshape(count, -1) * _silu(z)
    return gated @ own["linear_attn.out_proj"].T


def _norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _silu(x):
    return x * _sigmoid(x)


def _softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)
