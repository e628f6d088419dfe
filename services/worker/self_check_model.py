"""The self-check's tiny Llama: it is served as any model is, and held to a NumPy reference."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from sluice.kernels.runtime.base import NUMPY_TYPES, Runtime
from sluice.services.worker.models.llama_reference import LlamaReference
from sluice.services.worker.startup import start
from sluice.services.worker.step.runner import ModelRunner
from sluice.shared.protocol.messages import Admit, ChoiceParams, Plan, Reset
from sluice.shared.settings import Settings

# The heads are as wide as real models', so attention asks for as much shared memory.
CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "num_device_blocks": 64}
INHERITED = ("dtype", "deterministic", "enforce_eager", "cpu_ops")  # from the server's settings
PROMPT_LENGTHS = (37, 18)
STEPS = [{0: 37}, {0: 1, 1: 18}, {0: 1, 1: 1}, {1: 1}]  # tokens by row: prefill, mixed, decode
TOLERANCE = {"cpu": 0.01, "cuda": 0.25}  # of a logprob, in 32 bits and in 16


def check_tiny_model(settings: Settings, runtime: Runtime, triton: bool) -> None:
    """Decode two prompts greedily. Raise unless the reference has the same tokens and logprobs."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(CONFIG["vocab_size"], size=n).tolist() for n in PROMPT_LENGTHS]
    with tempfile.TemporaryDirectory() as name:
        _write_checkpoint(folder := Path(name), rng)
        fields: dict[str, Any] = {key: getattr(settings, key) for key in INHERITED} | LIMITS
        own = Settings.model_construct(model=name, data_dir=folder, **fields)  # reads no variable
        logging.disable(logging.INFO)  # its lines would pass for the served model's
        try:
            lifecycle = start(own, runtime, triton)
            lifecycle.reset(Reset(""))
        finally:
            logging.disable(logging.NOTSET)
        outputs, reference = _generate(lifecycle.runner, prompts), LlamaReference(folder)
        for prompt, (tokens, logprobs) in zip(prompts, outputs, strict=True):
            expected = reference.distributions(prompt, tokens)
            of_tokens = expected[np.arange(len(tokens)), tokens]
            error = np.max([abs(of_tokens - logprobs), expected.max(axis=1) - of_tokens])
            if not error <= TOLERANCE[runtime.device.kind]:
                raise ValueError(f"a logprob is {error:.2g} from the reference's")


def _generate(runner: ModelRunner, prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
    outputs: list[tuple[list[int], list[float]]] = [([], []) for _ in prompts]
    blocks, params = [[5, 2, 7], [1, 8, 4]], ChoiceParams(len(STEPS) + 1)
    for number, counts in enumerate(STEPS):
        admitted = [
            Admit(row, row + 1, prompt, 0, len(prompt) + params.max_tokens, blocks[row], params,
                  len(prompt))
            for row, prompt in enumerate(prompts)
            if counts.get(row) == len(prompt)
        ]  # fmt: skip
        plan = Plan("", number, admit=admitted, rows=[*counts], counts=[*counts.values()])
        result = runner.collect(runner.launch(plan))
        if result.rows != plan.rows:
            raise ValueError("a step drew no token, or had logits that are not finite")
        for row, token, logprob in zip(result.rows, result.tokens, result.logprobs, strict=True):
            outputs[row][0].append(token)
            outputs[row][1].append(logprob)
    return outputs


def _write_checkpoint(folder: Path, rng: np.random.Generator) -> None:
    """Write weights of a size at which every part of a layer moves the logits."""
    hidden, inner = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    kv = hidden // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
    matrices = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {"embed_tokens": rng.normal(0, 2 * hidden**-0.5, (CONFIG["vocab_size"], hidden))}
    norms = ["norm"]
    for layer in (f"layers.{index}" for index in range(CONFIG["num_hidden_layers"])):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for name, shape in matrices.items():
            tensors[f"{layer}.{name}"] = rng.normal(0, shape[1] ** -0.5, shape)
    tensors |= {name: rng.uniform(0.5, 1.5, hidden) for name in norms}
    narrow = NUMPY_TYPES["bfloat16"]
    named = {f"model.{name}.weight": values.astype(narrow) for name, values in tensors.items()}
    save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
