"""Tiny 4-bit checkpoints in each format, written from a seed.

tests/data/make_four_bit.py has each format's own library pack the same values, and stores a hash of
its tensors, which these must have too. The goldens are transformers' results on the weights that
the library reads back.
"""

import json
import zlib
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.family_models import FAMILY_CONFIGS, draw_tensors
from tests.tiny_models import COMMON, SPARSE, write_word_tokenizer

GOLDENS = Path(__file__).parent / "data" / "four_bit"
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
TYPES |= {"uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64"}


def compressed(stored, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": stored,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def int4(group, **more):
    return compressed("pack-quantized", type="int", strategy="group", group_size=group, **more)


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
MODELOPT = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
NVFP4 = compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)
MXFP4 = compressed("mxfp4-pack-quantized", type="float", strategy="group", group_size=32)
DENSE = COMMON | {"model_type": "llama", "intermediate_size": 192, "num_hidden_layers": 1}
EXPERTS = {"num_hidden_layers": 1, "moe_intermediate_size": 64, "num_experts": 3}
MOE = COMMON | SPARSE["qwen3_moe"] | EXPERTS | {"mlp_only_layers": [], "decoder_sparse_step": 1}
HYBRID = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 4}
HYBRID |= {"mlp_only_layers": [0, 1], "intermediate_size": 64, "num_hidden_layers": 2}
LATENT = {"q_lora_rank": 64, "v_head_dim": 32, "intermediate_size": 64, "n_routed_experts": 4}


class Case(NamedTuple):
    packing: str
    group: int
    quantization: dict
    config: dict


CASES = {
    "awq": Case(
        "awq",
        128,
        AWQ,
        DENSE | {"model_type": "qwen2", "hidden_size": 256, "intermediate_size": 768},
    ),
    "awq-hybrid": Case("awq", 32, AWQ | {"group_size": 32}, FAMILY_CONFIGS["qwen3_next"] | HYBRID),
    "gptq": Case("gptq", 32, GPTQ, DENSE | {"num_hidden_layers": 2}),
    "gptq-experts": Case("gptq", 32, GPTQ, MOE),
    "int4-latent": Case(
        "int4", 32, int4(32), FAMILY_CONFIGS["kimi_k2"] | LATENT | {"moe_intermediate_size": 64}
    ),
    "int4-asymmetric": Case("int4", 64, int4(64, symmetric=False), DENSE),
    "nvfp4-modelopt": Case("modelopt", 16, MODELOPT, MOE),
    "nvfp4": Case("nvfp4", 16, NVFP4, DENSE | {"attention_bias": True}),
    "mxfp4": Case("mxfp4", 32, MXFP4, DENSE),
}


class Drawn(NamedTuple):
    """A quantised weight: codes [rows, inputs], and scales and zero points [rows, groups]."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None  # in INT4
    groups: np.ndarray  # of each input
    gain: np.float32  # NVFP4's global scale

    @property
    def values(self):
        if self.zeros is None:
            numbers = self.codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        else:
            numbers = self.codes - self.zeros[:, self.groups].astype(np.float32)
        return numbers * self.scales.astype(np.float32)[:, self.groups] * self.gain


def is_quantised(name, shape):
    """As with the libraries, layers that are too narrow are left out, and no config says so."""
    return ".layers." in name and "proj" in name and len(shape) == 2 and shape[0] % 16 == 0


def draw_weight(case, name, shape, seed):
    rng = np.random.RandomState([seed, zlib.crc32(name.encode())])  # a frozen stream
    (rows, inputs), gain, zeros = shape, np.float32(1), None
    codes, by_group = rng.randint(0, 16, shape).astype("u1"), (rows, inputs // case.group)
    groups, spread = np.arange(inputs) // case.group, 0.3 / inputs**0.5
    if case.packing in ("awq", "gptq", "int4"):
        scales = (spread * rng.uniform(0.3, 1.5, by_group)).astype("f2")
        is_symmetric = case.quantization == int4(case.group)
        zeros = np.full(by_group, 8, "u1") if is_symmetric else rng.randint(0, 16, by_group, "u1")
    elif case.packing == "mxfp4":
        scales = np.exp2(rng.randint(-6, -3, by_group)).astype("f4")
    else:
        scales = np.exp2(rng.uniform(5, 8.8, by_group)).astype(ml_dtypes.float8_e4m3fn)
        scales[0, 0] = 2**-9  # a subnormal
        gain = np.float32(spread * rng.uniform(0.004, 0.012))
    if zeros is None:
        codes[codes == 8] = 0  # no library writes -0
    if case.quantization.get("desc_act"):  # layers with one input have one order
        reader = name.replace("up_proj", "gate_proj").replace("k_proj", "q_proj")
        stream = [seed, zlib.crc32(reader.replace("v_proj", "q_proj").encode())]
        groups = np.random.RandomState(stream).permutation(groups)
    return Drawn(codes, scales, zeros, groups.astype("i4"), gain)


def packed(nibbles, dtype="i4", order=slice(None)):
    """Pack each row's nibbles into integers, from the lowest on."""
    nibbles = nibbles.reshape(len(nibbles), -1, 8)[..., order].reshape(len(nibbles), -1)
    return np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(dtype)


def pieces_of(case, drawn):
    """Return a weight's tensors, by what follows its module's name."""
    codes, scales, zeros, groups, gain = drawn
    if case.packing == "awq":
        qweight, qzeros = (packed(x.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}
    if case.packing == "gptq":
        qzeros = packed(zeros.T) - np.int32(0x11111111)
        return {"qweight": packed(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    if case.packing == "int4":
        pieces = {"weight_packed": packed(codes), "weight_scale": scales}
        pieces["weight_shape"] = np.array(codes.shape, "i8")
        return pieces | ({} if (zeros == 8).all() else {"weight_zero_point": packed(zeros.T).T})
    if case.packing == "modelopt":
        return {"weight": packed(codes, "u1"), "weight_scale": scales, "weight_scale_2": gain}
    pieces = {"weight_packed": packed(codes, "u1"), "weight_scale": scales}
    if case.packing == "nvfp4":
        return pieces | {"weight_global_scale": 1 / gain[None]}
    return pieces | {"weight_scale": (np.log2(scales) + 127).astype("u1")}


def checkpoint_of(case, shapes, seed, pack=pieces_of):
    """Return a checkpoint's tensors, and the 32-bit ones that they stand for."""
    wide = draw_tensors({k: v for k, v in shapes.items() if not is_quantised(k, v)}, seed)
    stored, meant = dict(wide), dict(wide)
    for name in shapes.keys() - wide.keys():
        drawn, module = draw_weight(case, name, shapes[name], seed), name.removesuffix("weight")
        stored |= {module + piece: np.asarray(v) for piece, v in pack(case, drawn).items()}
        meant[name] = drawn.values
    return stored, meant


@cache
def four_bit_golden(name):
    return json.loads((GOLDENS / f"{name}.json").read_text())


def four_bit_tensors(name, step=0, case=None):
    """Return the checkpoint that the goldens are of, or another, and what it stands for."""
    golden = four_bit_golden(name)
    return checkpoint_of(case or CASES[name], golden["shapes"], golden["seed"] + step)


def as_safetensors(tensors):
    header, end = {}, 0
    for name, values in (tensors := dict(sorted(tensors.items()))).items():
        kind, span = TYPES[str(values.dtype)], [end, end := end + values.nbytes]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    return b"".join(
        [len(text).to_bytes(8, "little"), text, *(v.tobytes() for v in tensors.values())]
    )


def hash_of(tensors):
    return sha256(as_safetensors(tensors)).hexdigest()


def write_four_bit_model(name, folder, tensors=None, **changes):
    """Write a checkpoint. ModelOpt's has its format in a file of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    case = CASES[name]
    if case.packing == "modelopt" and "quantization_config" not in changes:
        described = {"quantization": case.quantization}
        (folder / "hf_quant_config.json").write_text(json.dumps(described))
    else:
        changes = {"quantization_config": case.quantization} | changes
    (folder / "config.json").write_text(json.dumps(case.config | changes))
    (folder / "model.safetensors").write_bytes(as_safetensors(tensors or four_bit_tensors(name)[0]))
    return write_word_tokenizer(folder)
