"""compile_for.py ARCH FOLDER: compile all that a model would launch on a card, with no card.

Prints one JSON line a kernel. It is a process of its own, as the tests' has chosen the interpreter.
"""

import json
import sys

from triton.runtime.jit import JITFunction

from sluice.kernels.ops import Heads
from sluice.kernels.pool import CacheLayout, Pool
from sluice.kernels.rows import Bounds
from sluice.kernels.runtime.base import FP8
from sluice.kernels.runtime.paddle_adapter import PaddleRuntime
from sluice.kernels.runtime.triton_driver import launch_triton_on
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.services.worker.graphs import Graphs
from sluice.services.worker.models.dense import DenseModel
from sluice.services.worker.parameters import Parameters
from sluice.shared.model_config import read_model_config
from sluice.shared.model_folder import find_folder
from sluice.shared.quantization import Quantization
from sluice.shared.speculation import NO_SPECULATION, Speculation

compiled, run = {}, JITFunction.run


def compile_only(self, *args, warmup, **options):
    kernel = run(self, *args, warmup=True, **options)
    if not warmup:  # while the warm-up only compiles, this is a future
        kernel = kernel.result() if hasattr(kernel, "result") else kernel
        compiled[kernel.hash] = kernel


JITFunction.run = compile_only
runtime = PaddleRuntime(cuda=False)
runtime.device.capability, runtime.device.processors = divmod(int(sys.argv[1]), 10), 132
runtime.matmul = lambda x, weight, out: None  # the CPU has none in bf16
launch_triton_on(0, runtime.device.capability)

config = read_model_config(find_folder(sys.argv[2]))
heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)


def warm_up(quantization=None, cache_dtype="bfloat16", speculation=NO_SPECULATION):
    layout, bounds = CacheLayout(16, cache_dtype), Bounds(256, 512, 16, 256, speculation)
    model = DenseModel(config, Parameters(runtime, "bfloat16", quantization), layout, 512)
    ops = TritonOps(runtime, bounds, heads, config.vocab_size, "bfloat16", cache_dtype)
    Graphs(model, ops, Pool(runtime.device, layout, 0)).warm_up()


if sys.argv[1] != "89":
    warm_up()
if sys.argv[1] != "80":  # FP8: the attention's layers by line, and the others by block
    warm_up(Quantization(spared=("mlp",)), FP8, Speculation(4))
    warm_up(Quantization(blocks=True, spared=("self_attn",)), FP8)
for kernel in compiled.values():
    report = {"name": kernel.name, "shared": kernel.metadata.shared}
    print(json.dumps(report | {"cubin": kernel.metadata_group[f"{kernel.name}.cubin"]}))
