"""What only the CPU's kernels have: packing, bits that ignore the batch, threads and a cache."""

import os
import platform
import subprocess
import sys
import threading

import numpy as np
import pytest

pytest.importorskip("llvmlite")  # a GPU install may do without it

from sluice.kernels import fp8
from sluice.kernels.cpu_ops import matmul
from sluice.kernels.cpu_ops.jit import compiler
from sluice.kernels.cpu_ops.jit.language import Floats, Ints, exp
from sluice.kernels.cpu_ops.jit.target import host_target, target_for
from sluice.kernels.cpu_ops.jit.thread_pool import SHARED_WORK, KernelThreadPool
from sluice.kernels.cpu_ops.op_set import CpuOps
from sluice.kernels.cpu_ops.packed import Packed
from sluice.kernels.layers import Experts, Linear, Norm, Routing
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES
from sluice.kernels.state.rows import Bounds
from sluice.shared.cgroups import usable_cores
from tests.kernels.cpu_targets import TARGETS, target_named
from tests.support import wait_for

PRECISIONS = ["bfloat16", "float16", "float32"]
BOUNDS = Bounds(8, 512, 16, 160)


def random(seed, *shape, dtype="float32"):
    values = np.random.default_rng(seed).standard_normal(shape)
    return values.astype(NUMPY_TYPES[dtype]).astype(np.float32)


@pytest.fixture(params=TARGETS)
def target(request):
    return target_named(request.param)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_a_weight_is_packed_in_its_own_precision_and_multiplied_exactly(cpu_runtime, target, dtype):
    values = random(0, 77, 45, dtype=dtype)
    values[3, :3] = 2.0**-24, -(2.0**-15), -0.0  # too small for a normal fp16
    packed = Packed(cpu_runtime, values.shape, "float32", target.panel)
    for first, end in [(50, 77), (0, 3), (3, 50)]:
        packed.write(values[first:end], first)
    assert packed.stored == dtype
    assert packed.read(2, 70).tobytes() == values[2:72].tobytes()
    ops, identity = CpuOps(cpu_runtime, BOUNDS, [], 64, target), np.eye(45)
    product = ops.linear(cpu_runtime.tensor(identity, "float32"), Linear(packed))
    np.testing.assert_array_equal(cpu_runtime.download(product), values.T)


def test_parts_in_new_precisions_lose_nothing_at_any_point(cpu_runtime):
    packed, values = Packed(cpu_runtime, (40, 9), "float32", 16), np.zeros((40, 9), np.float32)
    packed.write(values[:21])
    packed.write(values[21:], 21)
    plain = packed.plain()
    for seed, dtype in enumerate([*PRECISIONS, "float16", "bfloat16"]):
        for part in (slice(0, 21), slice(21, 40)):
            values[part] = random(seed, 40, 9, dtype=dtype)[part]
            packed.write(values[part], part.start)
            assert packed.read(0, 40).tobytes() == values.tobytes() == plain.numpy().tobytes()
        assert packed.stored == dtype


def test_a_tokens_bits_are_the_same_in_any_batch_on_any_threads(cpu_runtime, target):
    def tensor(values, dtype="float32"):
        return cpu_runtime.tensor(values, dtype)

    x, bias, norm = random(0, 110, 200), tensor(random(1, 300)), Norm(tensor(random(2, 200)), 0.1)
    linears = [Linear(tensor(random(3, 300, 200, dtype=dtype)), bias) for dtype in PRECISIONS]
    narrow = tensor(fp8.narrow(random(4, 300, 200)), FP8)
    linears.append(Linear(narrow, scales=tensor(random(5, 300, 1))))
    stacks = Linear(tensor(random(6, 3 * 40, 200))), Linear(tensor(random(7, 3 * 200, 20)))
    experts = Experts(Routing(3, 2), tensor(random(8, 3, 200) / 10), *stacks)

    def results(ops, tokens):
        lines = tensor(x[tokens])
        parts = [ops.gated_linear(lines, linear).numpy() for linear in linears]
        parts += [ops.add_norm(lines, None, norm).numpy(), ops.experts(lines, experts).numpy()]
        return np.hstack(parts)

    whole = results(CpuOps(cpu_runtime, BOUNDS, [], 64, target, threads=1), slice(None))
    assert np.isfinite(whole).all()
    for threads in (2, 5):
        ops, rng = CpuOps(cpu_runtime, BOUNDS, [], 64, target, threads), np.random.default_rng(0)
        for count in [*range(1, 10), 47, 49, 110]:
            tokens = rng.permutation(110)[:count]
            assert results(ops, tokens).tobytes() == whole[tokens].tobytes()


def convert(k, _, out: Floats, x: Floats, *, source, result, count):
    for vec in k.slices(count):
        out.of(result)[vec] = x.of(source)[vec]


def exponentials(k, _, out: Floats, x: Floats, *, count):
    for vec in k.slices(count):
        out[vec] = exp(x[vec])


def run(target, kernel, x, result_type, **constants):
    out = np.empty(len(x), result_type)
    KernelThreadPool(target, 1).launch(
        kernel, 1, 0, out.ctypes.data, x.ctypes.data, count=len(x), **constants
    )
    return out


def test_conversions_agree_with_numpy_on_every_value(target):
    for dtype, bits in [("float16", np.uint16), (FP8, np.uint8)]:
        every = np.arange(np.iinfo(bits).max + 1, dtype=bits).view(NUMPY_TYPES[dtype])
        every = every[~np.isnan(every)]
        widened = run(target, convert, every, np.float32, source=dtype, result="float32")
        assert widened.tobytes() == every.astype(np.float32).tobytes()
    edges = np.arange(1 << 16, dtype=np.uint32) << 16  # among them, every tie
    x = np.concatenate([edges, edges + 1, edges - 1]).view(np.float32)
    x = x[~np.isnan(x)]
    narrowed = run(target, convert, x, np.uint8, source="float32", result=FP8)
    assert narrowed.tobytes() == fp8.narrow(x).tobytes()


def test_nan_stays_nan_through_fp8(target):
    x = np.array([np.nan, -np.nan], np.float32)
    narrowed = run(target, convert, x, np.uint8, source="float32", result=FP8)
    assert np.isnan(fp8.widen(narrowed)).all()
    assert np.isnan(run(target, convert, narrowed, np.float32, source=FP8, result="float32")).all()


def test_exp_is_within_two_units_of_the_last_place(target):
    x = np.concatenate([np.linspace(-87, 88, 200_001), [0, -88, -np.inf]], dtype=np.float32)
    out = run(target, exponentials, x, np.float32)
    np.testing.assert_array_max_ulp(out[:-3], np.exp(x[:-3].astype(float)).astype("f4"), 2)
    assert out[-3:].tolist() == [1, 0, 0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM is set up for this machine alone")
@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [("skylake-avx512", "+avx512f,+avx512bw", "%zmm"), ("haswell", "+avx2,+fma", "%ymm")],
)
def test_the_matmul_keeps_its_sums_in_the_widest_registers(cpu, features, register):
    machine = compiler.target_machine(target := target_for(cpu, features))
    module = compiler.optimised(matmul.matmul, target, machine, {"dtype": "bfloat16"})
    products = [line for line in machine.emit_assembly(module).splitlines() if "vfmadd" in line]
    assert len(products) > 100
    assert all(register in line and "%rsp" not in line for line in products)


def count(k, task, counts: Ints):
    counts[task] += 1


def test_every_task_runs_once_with_more_threads_than_cores_and_the_helpers_leave():
    before = set(threading.enumerate())
    thread_pool, counts = KernelThreadPool(host_target(), 7), np.zeros(300, np.int32)
    helpers = set(threading.enumerate()) - before
    with thread_pool.recording() as commands:
        for tasks in range(300):
            thread_pool.launch(count, tasks, SHARED_WORK, counts.ctypes.data)
    for _ in range(9):
        thread_pool.replay(b"".join(commands))
    assert counts.tolist() == [10 * n for n in reversed(range(300))]
    assert len(helpers) == 6
    del thread_pool
    wait_for(lambda: not any(helper.is_alive() for helper in helpers), "the helpers to leave")


def test_compiled_code_is_cached_and_a_damaged_or_missing_cache_does_no_harm(tmp_path):
    script = """
import numpy as np
from sluice.kernels.cpu_ops import elementwise
from sluice.kernels.cpu_ops.jit import compiler, target, thread_pool
optimised, compiler.optimised = compiler.optimised, lambda *a: print("compiled") or optimised(*a)
x = np.array([0, 100, 3], "f4")
pool = thread_pool.KernelThreadPool(target.Target(), 1)
pool.launch(elementwise.gate, 1, 0, x.ctypes.data, x.ctypes.data + 4, 1)
assert x[0] == 300
"""

    def compiles(folder):
        env = os.environ | {"XDG_CACHE_HOME": str(folder)}
        return subprocess.check_output([sys.executable, "-c", script], env=env).count(b"compiled")

    assert (compiles(tmp_path), compiles(tmp_path)) == (2, 0)
    [gate] = tmp_path.rglob("gate-*")
    gate.write_bytes(gate.read_bytes()[:-9])
    assert compiles(tmp_path) == 1
    assert compiles(gate) == 2  # no folder can be made there


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("2:cpu,x:/gone", {"cpu,x/cpu.cfs_quota_us": "400", "cpu,x/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("", {}, 8),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
