"""compile_for.py ARCH FOLDER: compile all that a model would launch on a card, with no card.

Prints one JSON line a kernel. It is a process of its own, as the tests' has chosen the interpreter.
"""

import json
import sys

import numpy as np
from triton.runtime.jit import JITFunction

from sluice.kernels.layers import Columns, Experts, Linear, Norm, Routing
from sluice.kernels.mixers.attention import AttentionLayer, Heads
from sluice.kernels.mixers.delta import DeltaHeads, DeltaLayer
from sluice.kernels.mixers.latent import Indexer, LatentHeads, LatentLayer
from sluice.kernels.ops import Shape
from sluice.kernels.runtime.base import FP8
from sluice.kernels.runtime.paddle_adapter import PaddleRuntime
from sluice.kernels.runtime.triton_driver import launch_triton_on
from sluice.kernels.state.kv_pool import CacheLayout, KvPool
from sluice.kernels.state.routes import declare_routes
from sluice.kernels.state.row_states import RowStates
from sluice.kernels.state.rows import Bounds
from sluice.kernels.triton_ops.mixer import TritonBatch
from sluice.kernels.triton_ops.moe.routing import route
from sluice.kernels.triton_ops.op_set import TritonOps
from sluice.kernels.triton_ops.step.elementwise import gate
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.step.graphs import Graphs
from sluice.services.worker.weights.lora_parts import LoraParts
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import read_model_config
from sluice.shared.model.folder import find_folder
from sluice.shared.model.quantization import Quantization, parse_quantization
from sluice.shared.replay import RouteShape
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
launch_triton_on(0, runtime.device.capability)

config = read_model_config(find_folder(sys.argv[2]))
attention = config.layers[0].mixer
heads = Heads(attention.num_attention_heads, attention.num_key_value_heads, attention.head_dim)


def warm_up(quantization=None, cache_dtype="bfloat16", speculation=NO_SPECULATION):
    layout, bounds = CacheLayout(16, cache_dtype), Bounds(256, 512, 16, 256, speculation)
    model = DecoderModel(config, Parameters(runtime, "bfloat16", quantization), layout, 512)
    ops = TritonOps(runtime, bounds, [heads], config.vocab_size, "bfloat16", cache_dtype)
    Graphs(model, ops, KvPool(runtime.device, layout, 0)).warm_up()
    ops.lookups.compile()  # the warm-up has only their futures


def warm_up_scoring():
    layout, bounds = CacheLayout(16, "bfloat16"), Bounds(4, 512, 16, 64)
    model = DecoderModel(config, Parameters(runtime, "bfloat16"), layout, 512)
    ops = TritonOps(runtime, bounds, [heads], config.vocab_size, "bfloat16")
    graphs = Graphs(model, ops, KvPool(runtime.device, layout, 0))
    graphs.warm_up()
    ready = len(compiled)
    graphs.forward(Shape(bounds.tokens, "mixed"))
    for tokens in range(1, bounds.tokens + 1):
        graphs.score(0, tokens)
    assert len(compiled) == ready, "a scored prompt would wait for the compiler"


def empty(*shape, dtype="bfloat16"):
    return runtime.empty(shape, dtype)


def run_experts(tokens, scales=None):
    """Launch the experts' kernels.

    `scales` is the shape of those of a weight [4096, 256] in FP8.
    """
    ops = TritonOps(runtime, Bounds(8, 512, 16, 512), [heads], 64, "bfloat16")
    weight = empty(4096, 256, dtype=FP8 if scales else "bfloat16")
    down = Linear(weight, None, scales and empty(*scales, dtype="float32"))
    gate_up = down._replace(weight=empty(8192, 256, dtype=FP8 if scales else "bfloat16"))
    if scales:
        gate_up = gate_up._replace(scales=empty(2 * scales[0], scales[1], dtype="float32"))
    routing, bias = Routing(16, 8, "sigmoid", 4, 2), empty(16, dtype="float32")
    x, router = empty(tokens, 256), empty(16, 256, dtype="float32" if scales else "bfloat16")
    partials = ops.experts(x, Experts(routing, router, gate_up, down, bias), x)
    ops.add_partials(x, partials)


def run_lone_token():
    ops = TritonOps(runtime, Bounds(8, 512, 16, 512), [heads], 64, "bfloat16")
    stacks = Linear(empty(8192, 256)), Linear(empty(4096, 256))
    ops.experts(empty(1, 256), Experts(Routing(16, 8), empty(16, 256), *stacks))


def run_four_bit():
    """Launch the 4-bit kernels: a layer with desc_act, fused and widened, and experts in MXFP4."""
    ops = TritonOps(runtime, Bounds(8, 512, 16, 4096), [heads], 64, "bfloat16")

    def linear(config, rows):
        params = Parameters(runtime, "bfloat16", parse_quantization(config))
        return params.linear({"experts": rows}, 256, False)

    scattered = linear({"quant_method": "gptq", "desc_act": True}, 256)
    for tokens in (1, 4096):
        ops.gated_linear(empty(tokens, 256), scattered)
    stacks = (linear({"quant_method": "mxfp4"}, rows) for rows in (8192, 4096))
    ops.experts(empty(512, 256), Experts(Routing(16, 8), empty(16, 256), *stacks))


def run_extras():
    """Launch what replay data needs, at Qwen3-30B-A3B's sizes."""
    routes, layout = RouteShape(48, 8, 128), CacheLayout(16, "bfloat16")
    layout.declare("keys", 4, 128)
    declare_routes(layout, routes)
    ops = TritonOps(runtime, Bounds(8, 512, 16, 16, routes=routes), [heads], 151936, "bfloat16")
    ops.sampler.last_logits = empty(8, 151936, dtype="float32")
    choices = ops.tables["choices"].pointer
    experts = Experts(Routing(128, 8), empty(128, 256), Linear(None), Linear(None))
    route(ops.launch, ops.buffer, empty(4, 256), experts, ops.tables["used"].pointer, choices)
    ops.extras.compile(pool := KvPool(runtime.device, layout, 0))
    ops.extras.read_region(pool, layout.regions["keys"], 0, 0, 0, empty(8, 4, 128, dtype="float32"))


def run_drafts():
    bounds = Bounds(8, 512, 16, 64, Speculation(4, method="suffix", history=4096))
    ops = TritonOps(runtime, bounds, [heads], 64, "bfloat16")
    ops.sample(empty(8, 64), filtered=False)
    ops.lookups.compile()
    x, norm, columns = empty(8, 4096), Norm(empty(4096), 1e-6), empty(64, dtype="int32")
    ops.heads.swap_progress()
    ops.heads.take_next_ids(TritonBatch(Shape(8, "decode"), None))
    ops.heads.start_residual(ops.heads.join(x, norm, ops.heads.carried(8, 4096), norm))
    ops.heads.choose(empty(8, 32, dtype="float32"), x, columns, first=False)


def run_latent(queries):
    """Launch latent attention's kernels, at DeepSeek V3.2's head sizes."""
    heads, layout = LatentHeads(queries, 128, 64, 128, 512), CacheLayout(16, "bfloat16")
    ops = TritonOps(runtime, Bounds(8, 4096, 16, 16), [heads], 64, "bfloat16")
    norm, rope = Norm(empty(512), 1e-6), empty(4096, 64, dtype="float32")
    layer = LatentLayer(
        heads, layout.declare("latent", 1, 576), norm, empty(16, 512), rope, True, 0.1
    )
    indexer = Indexer(layout.declare("index", 1, 128), norm, empty(128), rope, False, 2048)
    batch = TritonBatch(Shape(8, "mixed"), KvPool(runtime.device, layout, 0))
    parts = [Columns(empty(8, n), 0, n) for n in (8192, 128, 64, queries * 192, 512, 64)]
    mixer = ops.mixer(heads)
    mixer.norm(parts[4], norm)
    mixer.window(batch, 2048)
    mixer.latent_attention(batch, *parts[3:], mixer.index(batch, *parts[:3], indexer), layer)


def run_delta():
    """Launch the gated delta net's kernels, at Qwen3.5-9B's sizes."""
    heads, layout = DeltaHeads(16, 32, 128, 128), CacheLayout(16, "bfloat16")
    layout.declare("keys", 1, 16)
    states, rates = heads.declare_states(layout, "delta", "bfloat16"), empty(32, dtype="float32")
    layer = DeltaLayer(heads, states, empty(8192, 1, 4), rates, rates, Norm(empty(128), 1e-6))
    ops, x = TritonOps(runtime, Bounds(1, 512, 16, 16), [heads], 64, "bfloat16"), empty(16, 12352)
    pool = KvPool(runtime.device, layout, 0, RowStates(runtime.device, states, 1))
    batch = TritonBatch(Shape(16, "mixed"), pool)
    ops.mixer(heads).delta_net(batch, Columns(x, 0, 12288), Columns(x, 12288, 64), layer)
    ops.extras.copy_state(pool, np.zeros(1, np.int32), np.zeros(1, np.int32), save=True)


def run_family_ops():
    """Launch what only some families need, and attention over the widest heads."""
    wide, layout = Heads(16, 1, 512), CacheLayout(16, "bfloat16")
    ops = TritonOps(runtime, Bounds(8, 512, 16, 16), [wide], 64, "bfloat16")
    regions = [layout.declare(name, 1, 512) for name in "kv"]
    layer, qkv = AttentionLayer(wide, *regions, None, gated=True), empty(16, 34 * 512)
    batch, mixer = (
        TritonBatch(Shape(16, "mixed"), KvPool(runtime.device, layout, 0)),
        ops.mixer(wide),
    )
    mixer.mean_squares(qkv, layer)
    mixer.attention(batch, (empty(16, 16 * 512), qkv), layer)
    ops.embed_layers(batch, empty(64, 512), 16.0, empty(16, 512), Norm(empty(256), 1e-6))
    gate(ops.launch, empty(16, 256), Columns(qkv, 0, 256), Linear(None))


def run_lora():
    """Launch the adapters' kernels, and the matmul that rounds its gate and up for their sake."""
    parts = LoraParts("bfloat16")
    dense = parts.declare({"gate": 2048, "up": 2048}, 256)
    down = parts.declare({f"m.experts.{n}.down": 256 for n in range(16)}, 256)
    bounds = Bounds(8, 512, 16, 512, lora=parts.bounds(2, 64))
    ops, linear = TritonOps(runtime, bounds, [heads], 64, "bfloat16"), Linear(empty(4096, 256))
    for _ in ops.adapters.modes():
        ops.gated_linear(empty(512, 256), linear._replace(lora=dense))
    ops.adapters.is_on = True
    factors, x = LatentHeads(2, 128, 64, 128, 512).lora_factors(False), empty(4, 1152)
    ops.adapters.add_by_head(x, Columns(x, 0, 384), dense, 2, factors)
    both = Linear(empty(8192, 256)), linear._replace(lora=down)
    ops.experts(empty(4, 256), Experts(Routing(16, 8), empty(16, 256), *both))


if sys.argv[1] != "89":
    run_lora()
    warm_up()
    warm_up_scoring()
    run_experts(4)
    run_experts(512)
    run_latent(128)
    run_family_ops()
    run_four_bit()
if sys.argv[1] == "90":
    run_drafts()
    run_latent(16)
    run_extras()
    run_delta()
    run_lone_token()
if sys.argv[1] != "80":  # FP8: the attention's layers by row, and the others by block
    warm_up(Quantization(spared=("mlp",)), FP8, Speculation(4))
    warm_up(Quantization(blocks=True, spared=("self_attn",)), FP8)
    run_experts(4, scales=(32, 2))
    run_experts(512, scales=(4096, 1))
for kernel in compiled.values():
    report = {"name": kernel.name, "shared": kernel.metadata.shared}
    print(json.dumps(report | {"cubin": kernel.metadata_group[f"{kernel.name}.cubin"]}))
