"""Round a model to 4 bits with no calibration, to measure servers' errors with `logprobs`.

    python -m benchmarks.quantize MODEL_FOLDER FORMAT FOLDER

FOLDER/served is the checkpoint, and FOLDER/exact has the same values in fp32, for transformers. The
model is one file of the Llama family, or of gpt-oss for that FORMAT. A Llama is padded with zeros
to multiples of 128, which vLLM's best kernels need.
"""

import json
import math
import re
import shutil
import sys
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests import four_bit_models as formats
from tests.four_bit_models import Case, Drawn, pieces_of

GROUP = 128
SPARED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
CASES = {
    "awq": Case("awq", GROUP, formats.AWQ, {}),
    "gptq": Case("gptq", GROUP, formats.GPTQ | {"group_size": GROUP, "sym": True}, {}),
    "int4": Case("int4", GROUP, formats.int4(GROUP), {}),
    "nvfp4": Case("nvfp4", 16, formats.NVFP4, {}),
    "mxfp4": Case("mxfp4", 32, formats.MXFP4, {}),
    "gpt-oss": Case("mxfp4", 32, {"quant_method": "mxfp4", "modules_to_not_convert": SPARED}, {}),
}
Tensors = dict[str, np.ndarray]


def padded(config: dict[str, Any], tensors: Tensors) -> Tensors:
    """Widen the hidden state and add heads, in `config` too. The norms make up for the zeros."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size, keys = config.get("head_dim") or hidden // heads, config["num_key_value_heads"]
    more_keys = keys + keys * size % GROUP // size
    heads = heads // keys * more_keys
    wide = hidden + -hidden % math.lcm(GROUP, heads)
    config |= {"hidden_size": wide, "head_dim": size}
    config |= {"num_attention_heads": heads, "num_key_value_heads": more_keys}
    config["rms_norm_eps"] *= hidden / wide
    result = {}
    for name, values in tensors.items():
        shape = [wide if side == hidden else side for side in values.shape]
        if "self_attn" in name:
            shape["o_proj" in name] = size * (more_keys if re.search("[kv]_proj", name) else heads)
        if values.ndim == 1:
            values = (values.astype(np.float32) * (hidden / wide) ** 0.5).astype(values.dtype)
        result[name] = np.pad(values, [(0, n) for n in np.subtract(shape, values.shape)])
    return result


def rounded(case: Case, weight: np.ndarray, module: str, largest: float) -> Drawn:
    """Round a weight to the nearest codes. Those that run as one share `module` and `largest`."""
    (rows, inputs), order, gain = weight.shape, np.arange(weight.shape[1]), np.float32(1)
    if case.quantization.get("desc_act"):
        order = np.random.default_rng(zlib.crc32(module.encode())).permutation(inputs)
    groups = weight.take(order, axis=1).astype(np.float32).reshape(rows, -1, case.group)
    low, high = groups.min(-1, initial=-1e-4), groups.max(-1, initial=1e-4)
    peak, zeros = np.maximum(high, -low), None
    if case.packing == "nvfp4":
        gain = np.float32(largest / 6 / 448)
        scales = np.maximum(peak / 6 / gain, 2**-6).astype(ml_dtypes.float8_e4m3fn)
    elif case.packing == "mxfp4":
        scales = np.exp2(np.ceil(np.log2(peak / 6)))
    else:
        scales = (high - low) / 15 if case.packing == "awq" else peak / 7
        scales = scales.astype(ml_dtypes.bfloat16).astype(np.float16)
        zeros = np.rint(-low / scales) if case.packing == "awq" else np.full(peak.shape, 8)
        zeros = zeros.clip(0, 15).astype(np.uint8)
    groups /= scales.astype(np.float32)[..., None] * gain
    if zeros is None:
        codes = groups.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    else:
        codes = (np.rint(groups) + zeros[..., None]).clip(0, 15).astype(np.uint8)
    back = order.argsort().astype(np.int32)
    return Drawn(
        codes.reshape(rows, -1).take(back, axis=1), scales, zeros, back // case.group, gain
    )


def quantize_layers(case: Case, served: Tensors, exact: Tensors) -> None:
    modules = {name: name.rsplit(".", 2)[0] for name in served if name.endswith("_proj.weight")}
    largest = dict.fromkeys(modules.values(), 0.0)
    for name, module in modules.items():
        largest[module] = max(largest[module], np.abs(exact[name]).max())
    for name, module in modules.items():
        drawn = rounded(case, served.pop(name), module, largest[module])
        served |= {name.removesuffix("weight") + k: v for k, v in pieces_of(case, drawn).items()}
        exact[name] = drawn.values


def quantize_experts(case: Case, served: Tensors, exact: Tensors) -> None:
    for name in [name for name in served if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, rows = served[name].shape
        drawn = rounded(case, served.pop(name).swapaxes(1, 2).reshape(-1, inputs), name, 0)
        pieces = pieces_of(case, drawn)
        served[f"{name}_blocks"] = pieces["weight_packed"].reshape(experts, rows, -1, 16)
        served[f"{name}_scales"] = pieces["weight_scale"].reshape(experts, rows, -1)
        exact[name] = drawn.values.reshape(experts, rows, inputs).swapaxes(1, 2)


def main(model: Path, format: str, folder: Path) -> None:
    config, case = json.loads((model / "config.json").read_text()), CASES[format]
    served = load_file(model / "model.safetensors")
    served = served if format == "gpt-oss" else padded(config, served)
    exact = {name: values.astype(np.float32) for name, values in served.items()}
    (quantize_experts if format == "gpt-oss" else quantize_layers)(case, served, exact)
    quantized = config | {"quantization_config": case.quantization}
    for name, own, tensors in [("exact", config, exact), ("served", quantized, served)]:
        shutil.copytree(model, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        tensors = {key: np.ascontiguousarray(values) for key, values in tensors.items()}
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
        (folder / name / "config.json").write_text(json.dumps(own))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
