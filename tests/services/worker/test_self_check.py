"""The self-check's verdicts, fallbacks and memory. tests/card runs it on the Triton kernels."""

import pytest

from sluice.kernels.cpu_ops.attention_mixer import CpuAttention
from sluice.kernels.cpu_ops.jit import compiler
from sluice.kernels.runtime.device import CpuDevice
from sluice.services.worker import self_check, startup
from sluice.services.worker.self_check import prove_runtime
from sluice.services.worker.step.graphs import Graphs
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.services.worker.backends.test_cuda import CudaBackendOnReferenceOps


@pytest.fixture
def prove(cpu_runtime, tmp_path, monkeypatch):
    kernels = compiler.cache_folder()
    monkeypatch.setattr(compiler, "cache_folder", lambda: kernels)  # these need not be cold
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu_runtime, "device", CpuDevice())
    return lambda **settings: prove_runtime(Settings(model="m", **settings), cpu_runtime, False)


@pytest.fixture
def tries(monkeypatch):
    """Stands in for the two slow checks, and lists the tiny model's runs."""
    runs = []
    monkeypatch.setattr(self_check, "check_tiny_model", lambda *_: runs.append(1))
    monkeypatch.setattr(self_check, "_check_sharing", lambda device: None)
    return runs


def test_a_sound_runtime_passes_whatever_variables_the_server_has(prove, monkeypatch, caplog):
    monkeypatch.setenv("SLUICE_MAX_MODEL_LEN", "4096")
    assert prove() == Settings(model="m")
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_a_verdict_lasts_until_something_that_it_depends_on_changes(
    prove, tries, cpu_runtime, monkeypatch, tmp_path
):
    def checks_once(**settings):
        tries.clear()
        prove(**settings), prove(**settings)
        return len(tries) == 1

    prove(self_check=False)
    assert not tries
    assert checks_once() and checks_once(deterministic=True) and not checks_once(port=1)
    cpu_runtime.device.driver_version = 13000
    assert checks_once()
    (tmp_path / "libraries/nvidia_cublas-13.1.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "libraries")
    assert checks_once()
    for verdict in (tmp_path / "sluice/self-check").iterdir():
        verdict.write_text('{"model_prob')
    assert checks_once()


def test_wrong_cpu_kernels_fall_back_to_the_reference_ops_or_stop(prove, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(CpuAttention, "attention", lambda self, batch, queries, layer: queries)
        assert prove().cpu_ops == "paddle"
        with pytest.raises(SluiceError, match=r"failed at a tiny model: .* a logprob is"):
            prove(deterministic=True)
    caplog.clear()
    assert prove().cpu_ops == "paddle"
    assert "passed with --cpu-ops paddle" in caplog.text and "To check again" in caplog.text


@pytest.mark.parametrize("fault", ["raises", "replays nothing"])
def test_graphs_that_fail_fall_back_to_eager_launches(prove, cpu_runtime, monkeypatch, fault):
    def capture(graphs, runtime):
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        graphs.sample = lambda *_: None

    for module in (startup, self_check):
        monkeypatch.setattr(module, "select_backend", lambda *a: CudaBackendOnReferenceOps(*a[:2]))
    monkeypatch.setattr(self_check, "_check_sharing", lambda device: None)
    monkeypatch.setattr(cpu_runtime.device, "memory", lambda: (8 << 30, 8 << 30))
    monkeypatch.setattr(CudaBackendOnReferenceOps, "warm_up", lambda self, graphs: None)
    monkeypatch.setattr(Graphs, "capture", capture)
    assert prove(dtype="float32").enforce_eager


def test_a_broken_contract_stops_the_start_with_its_fix(prove, cpu_runtime, monkeypatch):
    monkeypatch.setattr(cpu_runtime, "matmul", lambda x, weight, out: None)
    with pytest.raises(SluiceError, match=r"matmul writes in place: .* Reinstall the framework"):
        prove()


def test_memory_that_reads_wrong_elsewhere_is_not_shared(prove, cpu_runtime, monkeypatch, caplog):
    device = cpu_runtime.device
    other, export = device.allocate(1 << 21), device.export
    monkeypatch.setattr(self_check, "check_tiny_model", lambda *_: None)
    monkeypatch.setattr(device, "export", lambda memory: export(other))
    prove()
    assert "it read other bytes" in caplog.text and export(other) is None
