import contextlib

import pytest
import redis

from sluice.kernels import runtime_contract
from sluice.services.cli.tools.doctor import run_doctor
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.rig.managed import RedisServer, ReplicatedRedis
from tests.services.cli.support import sluice, the_error
from tests.support import free_port


def failures(report):
    """Each failed line of a report, with the fix under it."""
    lines = report.splitlines()
    return [(line, lines[at + 1]) for at, line in enumerate(lines) if line.startswith("FAIL")]


def test_a_working_machine_passes_every_contract_check():
    result = sluice("doctor", "--device", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    passed = "\n".join(line for line in result.stdout.splitlines() if line.startswith("ok"))
    checks = [check.name for check in runtime_contract.CHECKS if not check.cuda_only]
    for subject in ["Python", "sluice-llm", "Redis", "paddle on cpu", "CPU kernels", *checks]:
        assert subject in passed


def test_every_failure_is_reported_with_its_fix(tmp_path):
    second_paddle = tmp_path / "paddlepaddle_gpu-3.3.1.dist-info"
    second_paddle.mkdir()
    (second_paddle / "METADATA").write_text("Name: paddlepaddle-gpu\nVersion: 3.3.1\n")
    flags = ("--device", "cuda", "--redis-url", f"redis://:hunter2@127.0.0.1:{free_port()}")
    result = sluice("doctor", *flags, env={"PYTHONPATH": tmp_path, "CUDA_VISIBLE_DEVICES": ""})
    assert "3 of the checks" in the_error(result.returncode, result.stderr)
    paddles, server, runtime = (fix for _, fix in failures(result.stdout))
    assert "pip uninstall" in paddles and "--redis-url" in server and "install.md" in runtime
    assert "hunter2" not in result.stdout


def test_a_cpu_that_cannot_compile_kernels_fails(monkeypatch, capsys, redis_url):
    def refuse(*_, **__):
        raise OSError("Could not load libllvmlite.so")

    monkeypatch.setattr(runtime_contract, "CHECKS", [])
    monkeypatch.setattr("sluice.kernels.cpu_ops.jit.thread_pool.load", refuse)
    with pytest.raises(SluiceError, match="1 of the checks"):
        run_doctor(Settings(model="unused", device="cpu", redis_url=redis_url))
    ((line, fix),) = failures(capsys.readouterr().out)
    assert "libllvmlite" in line and "--cpu-ops paddle" in fix
    run_doctor(Settings(model="unused", device="cpu", redis_url=redis_url, cpu_ops="paddle"))


def test_a_broken_contract_check_is_reported_and_the_next_still_runs(
    monkeypatch, capsys, redis_url
):
    checks = [
        runtime_contract.ContractCheck("division", lambda runtime: 1 / 0, "Divide by less.", False),
        runtime_contract.ContractCheck("afterwards", lambda runtime: None, "", False),
    ]
    monkeypatch.setattr(runtime_contract, "CHECKS", checks)
    with pytest.raises(SluiceError, match="1 of the checks"):
        run_doctor(Settings(model="unused", device="cpu", redis_url=redis_url))
    report = capsys.readouterr().out
    ((line, fix),) = failures(report)
    assert "ZeroDivisionError" in line and "Divide by less." in fix and "afterwards" in report


def test_a_redis_that_is_too_old_or_does_not_start_fails(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(runtime_contract, "CHECKS", [])
    settings = Settings(model="unused", device="cpu", redis_url=None)
    with monkeypatch.context() as patch, pytest.raises(SluiceError):
        patch.setattr("redis.Redis.info", lambda *_: {"redis_version": "6.0.16"})
        run_doctor(settings)
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho 'missing library'\nexit 127\n")
    (tmp_path / "redis-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SluiceError):
        run_doctor(settings)
    (old, _), (broken, fix) = failures(capsys.readouterr().out)
    assert "6.0.16" in old and "missing library" in broken and "apt install" in fix


def test_a_limited_user_behind_sentinel_passes_and_cluster_mode_fails(monkeypatch, capsys):
    monkeypatch.setattr(runtime_contract, "CHECKS", [])

    def examine(url):
        run_doctor(Settings(model="unused", device="cpu", cpu_ops="paddle", redis_url=url))
        return capsys.readouterr().out

    with contextlib.ExitStack() as stack:
        servers = ReplicatedRedis(stack)
        assert servers.primary.admin.info()["redis_version"] in examine(servers.url)
        assert "noeviction" not in examine(servers.primary.url)
        servers.primary.admin.config_set("maxmemory", "1gb")
        servers.primary.admin.config_set("maxmemory-policy", "volatile-lru")
        assert "noeviction" not in examine(servers.primary.url)
        servers.primary.admin.config_set("maxmemory-policy", "allkeys-lru")
        assert "noeviction" in examine(servers.primary.url)
        with pytest.raises(SluiceError, match="1 of the checks"):
            examine(RedisServer(stack, "cluster-enabled yes", f"cluster-port {free_port()}").url)
    ((line, _),) = failures(capsys.readouterr().out)
    assert "Redis Cluster is not supported" in line


def test_a_redis_on_a_port_fails_until_it_has_a_password(monkeypatch, capsys, redis_port):
    monkeypatch.setattr(runtime_contract, "CHECKS", [])
    address = f"127.0.0.1:{redis_port}"
    with pytest.raises(SluiceError, match="1 of the checks"):
        run_doctor(Settings(model="unused", device="cpu", redis_url=f"redis://{address}"))
    ((line, _),) = failures(capsys.readouterr().out)
    assert "no password" in line and "requirepass" in line
    with redis.Redis("127.0.0.1", redis_port) as client:
        client.config_set("requirepass", "hunter2")
    run_doctor(Settings(model="unused", device="cpu", redis_url=f"redis://:hunter2@{address}"))
