"""Write four_bit/NAME.json for each tiny model of four_bit_models.py, or for those that are named.

Each format's own library packs the seeded weights, and reads them back for transformers, which
runs greedy and in fp32. A file has its results, the tensors' shapes and the checkpoint's hash.

Run it in an environment of its own with torch, transformers, autoawq, gptqmodel, nvidia-modelopt
and compressed-tensors:

    python -P tests/data/make_four_bit.py [NAME...]
"""

import json
import sys
import tempfile
from copy import deepcopy
from importlib import metadata
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

sys.path.append(str(Path(__file__).parents[2]))
from tests.data.make_goldens import check_steady, generate
from tests.four_bit_models import CASES, GOLDENS, as_safetensors, checkpoint_of, hash_of
from tests.tiny_models import PROMPTS

# Only their layers are used. Their packages' own imports need other versions of the rest.
MODELOPT = [f"modelopt.torch.quantization{part}" for part in ("", ".qtensor", ".backends")]
for package in ("awq", "gptqmodel", "gptqmodel.models", "modelopt.torch", *MODELOPT):
    sys.modules[package] = module_from_spec(find_spec(package))
vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)


def tensor(values):
    return torch.from_numpy(np.asarray(values, np.float32))


def array(values):
    if values.dtype == torch.float8_e4m3fn:
        return values.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    return values.detach().numpy()


def layer_of(drawn):
    layer = torch.nn.Linear(*drawn.codes.shape[::-1], bias=False)
    layer.weight.data = tensor(drawn.values)
    return layer


def by_autoawq(case, drawn):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros = tensor(drawn.scales.T), tensor(drawn.zeros.T)
    layer = WQLinear_GEMM.from_linear(layer_of(drawn), 4, case.group, False, scales, zeros)
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, case.group)
    return layer.state_dict(), values.T


def by_gptqmodel(case, drawn):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils import model as conversions

    (rows, inputs), groups = drawn.codes.shape, torch.from_numpy(drawn.groups)
    layer = TorchLinear(4, case.group, False, True, inputs, rows)
    layer.pack_original(layer_of(drawn), tensor(drawn.scales), tensor(drawn.zeros), groups)
    config = QuantizeConfig(bits=4, group_size=case.group, desc_act=True, sym=False)
    conversions.convert_gptq_v2_to_v1_format_module(layer, config)
    pieces = deepcopy(layer.state_dict())
    conversions.convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
    layer.post_init()
    layer.scales = layer.scales.float()
    return pieces, layer.dequantize_weight().T


def by_modelopt(case, drawn):
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    given = tensor(drawn.scales).to(torch.float8_e4m3fn), tensor(drawn.gain)
    weight, scales, gain = NVFP4QTensor.quantize(tensor(drawn.values), case.group, *given)
    values = weight.dequantize(
        torch.float32, scale=scales, double_scale=gain, block_sizes={-1: case.group}
    )
    pieces = {"weight": weight._quantized_data, "weight_scale": scales, "weight_scale_2": gain}
    return pieces, values


def by_compressed_tensors(case, drawn):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = deepcopy(case.quantization["config_groups"]["group_0"])
    state = {"weight": tensor(drawn.values), "weight_scale": tensor(drawn.scales)}
    if case.packing == "int4":
        state["weight_scale"] = state["weight_scale"].half()
        state["weight_zero_point"] = (tensor(drawn.zeros) - 8).to(torch.int8)
    elif case.packing == "nvfp4":
        state["weight_global_scale"] = 1 / tensor(drawn.gain[None])
    else:
        scheme["weights"]["scale_dtype"] = torch.uint8
    scheme = QuantizationScheme(**scheme)
    compressor = BaseCompressor.get_value_from_registry(case.quantization["format"])
    pieces = compressor.compress(state, scheme)
    wide = {"weight_scale": pieces["weight_scale"].float()} if case.packing == "int4" else {}
    values = compressor.decompress(pieces | wide, scheme)["weight"]
    if case.packing == "nvfp4":  # it widens to bf16, so fp32 takes its last step again
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize

        numbers = unpack_fp4_from_uint8(pieces["weight_packed"], *values.shape).float()
        scales, gain = pieces["weight_scale"].float(), pieces["weight_global_scale"]
        values = dequantize(numbers, scales, None, scheme.weights, torch.float32, global_scale=gain)
    return pieces, values


LIBRARIES = {"awq": ("autoawq", by_autoawq), "gptq": ("gptqmodel", by_gptqmodel)}
LIBRARIES["modelopt"] = "nvidia-modelopt", by_modelopt


@torch.no_grad()
def golden_of(case, folder, seed):
    library, pack = LIBRARIES.get(case.packing, ("compressed-tensors", by_compressed_tensors))
    keys = deepcopy(case.config)
    keys["model_type"] = keys["model_type"].replace("kimi_k2", "deepseek_v3")
    auto = transformers.AutoModelForCausalLM
    auto.from_config(transformers.AutoConfig.for_model(**keys)).save_pretrained(folder)
    shapes = {key: [*v.shape] for key, v in load_file(folder / "model.safetensors").items()}

    def pack_and_check(case, drawn):
        pieces, values = pack(case, drawn)
        np.testing.assert_allclose(values.float().numpy(), drawn.values, rtol=3e-7)
        return {name: array(piece) for name, piece in pieces.items()}

    stored, meant = checkpoint_of(case, shapes, seed, pack_and_check)
    (folder / "model.safetensors").write_bytes(as_safetensors(meant))
    options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
    model, report = auto.from_pretrained(folder, **options)
    assert not any(report.values()), report
    results = [generate(model, prompt) for prompt in PROMPTS]
    try:
        check_steady(model, results)
    except AssertionError:
        assert seed < 20, "every draw hangs on rounding"
        return golden_of(case, folder, seed + 1)
    return {
        "method": f"transformers {transformers.__version__}, fp32, greedy, EOS ignored",
        "library": f"{library} {metadata.version(library)}",
        "seed": seed,
        "shapes": shapes,
        "hash": hash_of(stored),
        "results": results,
    }


for name in sys.argv[1:] or CASES:
    with tempfile.TemporaryDirectory() as folder:
        golden = json.dumps(golden_of(CASES[name], Path(folder), 0), separators=(",", ":"))
    (GOLDENS / f"{name}.json").write_text(golden + "\n")
