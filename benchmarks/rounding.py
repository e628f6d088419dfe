"""Where the error of bf16's logprobs comes from, with no kernel involved.

    python benchmarks/rounding.py MODEL_FOLDER [TOKENS [TEXT_FILE]]

It runs a Llama or a Qwen3 in fp32 on PyTorch, and rounds only at chosen places. It holds one layer
at a time, so a CPU will do. A folder with only a config.json gets random weights and tokens.
Errors are averaged over the model's own distribution, as sampling would average them. With real
weights, each is also given as a share of the error of transformers' own bf16.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor, bfloat16, float16, float32

if TYPE_CHECKING:
    from transformers import PretrainedConfig

BOUND = 0.1

Weights = Callable[..., Tensor]  # from a name and a shape


@dataclass(frozen=True)
class Rounding:
    """The type that each kind of value passes through. Weights are in bf16 for all."""

    inputs: torch.dtype = bfloat16  # of matmuls: what a card's tensor cores take
    attention: torch.dtype = bfloat16  # queries, keys, values and their weights
    outputs: torch.dtype = bfloat16  # of matmuls
    residual: torch.dtype = float32
    logits: torch.dtype = float32
    splits: int = 4  # of the matmuls that may be split. Each is rounded, and so is their sum.
    exact_layers: int = 0  # these first ones round nothing


EXACT = Rounding(float32, float32, float32, splits=1)
VARIANTS = {
    "as served": Rounding(),
    "with no split-K": Rounding(splits=1),
    "with the residual and the logits in bf16": Rounding(residual=bfloat16, logits=bfloat16),
    "with fp32 outputs and fp16 attention": replace(EXACT, inputs=bfloat16, attention=float16),
    "with an exact first layer": Rounding(exact_layers=1),
}


def through(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).float()


def weights_of(folder: Path, config: "PretrainedConfig") -> Weights:
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def weight(name: str, *shape: int) -> Tensor:
        if files:
            return through(holders[name].get_tensor(name), bfloat16)
        if len(shape) == 1:
            return torch.ones(shape)
        return through(torch.empty(shape).normal_(0, config.initializer_range), bfloat16)

    return weight


class Layer:
    def __init__(self, config: "PretrainedConfig", weight: Weights, index: int) -> None:
        hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
        queries, kv = config.num_attention_heads * head, config.num_key_value_heads * head
        shapes = {
            "input_layernorm": [hidden],
            "post_attention_layernorm": [hidden],
            "self_attn.q_proj": [queries, hidden],
            "self_attn.k_proj": [kv, hidden],
            "self_attn.v_proj": [kv, hidden],
            "self_attn.o_proj": [hidden, queries],
            "mlp.gate_proj": [inner, hidden],
            "mlp.up_proj": [inner, hidden],
            "mlp.down_proj": [hidden, inner],
        }
        if config.model_type == "qwen3":
            shapes |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head]}
        self.config = config
        self.weights = {
            name.split(".")[-1]: weight(f"model.layers.{index}.{name}.weight", *shape)
            for name, shape in shapes.items()
        }

    def __call__(self, residual: Tensor, to: Rounding) -> Tensor:
        def linear(x: Tensor, name: str) -> Tensor:
            return through(x, to.inputs) @ self.weights[f"{name}_proj"].T

        def split(x: Tensor, name: str) -> Tensor:
            weight = self.weights[f"{name}_proj"]
            parts = zip(
                *(y.chunk(to.splits, 1) for y in (through(x, to.inputs), weight)), strict=True
            )
            return through(sum(through(a @ b.T, to.outputs) for a, b in parts), to.outputs)

        x = self._norm(residual, "input_layernorm")
        attended = self._attend([split(x, name) for name in "qkv"], to.attention)
        residual = through(residual, to.residual) + split(attended, "o")
        x = self._norm(residual, "post_attention_layernorm")
        x = torch.nn.functional.silu(linear(x, "gate")) * linear(x, "up")
        return through(residual, to.residual) + split(x, "down")

    def _attend(self, qkv: list[Tensor], dtype: torch.dtype) -> Tensor:
        tokens, head = len(qkv[0]), self.config.head_dim
        q, k, v = (x.view(tokens, -1, head).transpose(0, 1) for x in qkv)
        q, k = self._rope(self._norm(q, "q_norm")), self._rope(self._norm(k, "k_norm"))
        q, k, v = (through(x, dtype).repeat_interleave(len(q) // len(x), 0) for x in (q, k, v))
        scores = q @ k.mT * head**-0.5 + torch.full((tokens, tokens), -torch.inf).triu(1)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        attended = through(weights, dtype) @ v / weights.sum(-1, keepdim=True)
        return attended.transpose(0, 1).flatten(1)

    def _rope(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        half = first.shape[-1]
        rates = self.config.rope_parameters["rope_theta"] ** (-torch.arange(half) / half)
        angles = torch.arange(x.shape[1])[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        if name not in self.weights:
            return x
        return torch.rms_norm(x, x.shape[-1:], self.weights[name], self.config.rms_norm_eps)


def logprobs(folder: Path, ids: Tensor, roundings: list[Rounding]) -> list[Tensor]:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    weight, table = weights_of(folder, config), (config.vocab_size, config.hidden_size)
    head = weight("model.embed_tokens.weight", *table)
    states = [head[ids]] * len(roundings)
    for index in range(config.num_hidden_layers):
        layer = Layer(config, weight, index)
        now = [EXACT if index < to.exact_layers else to for to in roundings]
        states = list(map(layer, states, now))
    if not config.tie_word_embeddings:
        head = weight("lm_head.weight", *table)
    scale = weight("model.norm.weight", config.hidden_size)
    states = [torch.rms_norm(x, table[1:], scale, config.rms_norm_eps) for x in states]
    return [
        through(through(x, to.inputs) @ head.T, to.logits).log_softmax(-1)
        for x, to in zip(states, roundings, strict=True)
    ]


@torch.no_grad()
def in_transformers(folder: Path, ids: Tensor) -> Tensor:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=bfloat16)
    return model(ids[None]).logits[0].float().log_softmax(-1)


def main(model: str, tokens: str = "256", text: str = "README.md") -> None:
    torch.manual_seed(0)
    folder, ids = Path(model), torch.randint(2000, (int(tokens),))
    if (tokenizer := folder / "tokenizer.json").exists():
        ids = torch.tensor(Tokenizer.from_file(str(tokenizer)).encode(Path(text).read_text()).ids)
    exact, *rounded = logprobs(folder, ids[: int(tokens)], [EXACT, *VARIANTS.values()])
    shares, own = exact.exp() / len(exact), None
    if any(folder.glob("*.safetensors")):
        own = (shares * (in_transformers(folder, ids[: int(tokens)]) - exact).abs()).sum().item()
    for name, found in zip(VARIANTS, rounded, strict=True):
        error = (found - exact).abs()
        mean, over = (shares * error).sum().item(), shares[error > BOUND].sum().item()
        line = {"rounding": name, "mean": round(mean, 4), "over 0.1": round(over, 4)}
        print(json.dumps(line | {"of transformers'": own and round(mean / own, 2)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
