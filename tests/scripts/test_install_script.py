"""The build that scripts/serve installs, with a stand-in nvidia-smi and a local index."""

import functools
import os
import runpy
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.stand_in_cards import AMPERE, BLACKWELL, HOPPER, TURING, show_cards

ROOT = Path(__file__).parents[2]
# A project with Sluice's scripts and requirements, whose `sluice` lists what is installed.
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "sluice-llm"
version = "1"
optional-dependencies = { speech = ["soxr"] }
"""
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    return shutil.copy("sluice_llm-1-py3-none-any.whl", folder).rpartition("/")[2]
"""
LISTER = """
import sys
from importlib import metadata
def main():
    print(*sorted(f"{d.name}={d.version}" for d in metadata.distributions()), *sys.argv[1:])
"""


def write_wheel(folder, name, version, *needs, files=()):
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        f"{stem}.dist-info/METADATA": info + "".join(f"Requires-Dist: {n}\n" for n in needs),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in (contents | dict(files)).items():
            wheel.writestr(path, text)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """A server of empty wheels: the usual index at /simple, and Paddle's at /paddle."""
    root = tmp_path_factory.mktemp("index")
    for folder, name, *rest in [
        ("simple", "paddlepaddle", "3.3.1"),
        ("simple", "triton", "3.6.0"),
        ("simple", "soxr", "1"),
        ("simple", "cuda-bindings", "12.9.4"),
        ("simple", "cuda-bindings", "13.0.3"),
        ("simple", "nvidia-nccl-cu12", "1"),
        ("simple", "torch", "2.10.0", "cuda-bindings==12.9.4"),
        ("simple", "torch", "2.11.0", "cuda-bindings>=13"),
        ("paddle/cu126", "paddlepaddle-gpu", "3.3.1+cu126", "nvidia-nccl-cu12"),
        ("paddle/cu129", "paddlepaddle-gpu", "3.3.1+cu129", "nvidia-nccl-cu12"),
        ("stale/cu129", "paddlepaddle-gpu", "2.6.2"),
        ("broken/cu129", "paddlepaddle-gpu", "3.3.1", "a-library-that-is-missing"),
    ]:
        write_wheel(root / folder / name, name, *rest)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def local_indexes_only(monkeypatch, index):
    for name in [name for name in os.environ if name.startswith(("PIP_", "SLUICE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{index}/simple")
    monkeypatch.setenv("SLUICE_PADDLE_INDEX", f"{index}/paddle")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Gives the name of the first choice for some cards, with the reason."""

    def choose(*cards, flags="", status=0):
        if cards:
            show_cards(monkeypatch, tmp_path, *cards, status=status)
        else:
            monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        monkeypatch.setattr(sys, "path", [*sys.path])
        script = runpy.run_path(ROOT / "scripts/install.py")["choose"].__globals__
        script["INDEX_SECONDS"] = 0.2 if "silent" in script["INDEX"] else 60
        monkeypatch.setattr("kernels.runtime.builds.PCI_DEVICES", tmp_path / "pci")
        build, reason = next(script["choose"](*script["read_wishes"](("model", *flags.split()))))
        return build.name, reason

    return choose


@pytest.mark.parametrize(
    ("cards", "with_index", "without"),
    [
        ([AMPERE], "paddle-cu126", "torch-cu128"),
        (["NVIDIA L4, 8.9, 525.60.13"], "paddle-cu126", "torch-cu128"),
        ([HOPPER], "paddle-cu129", "torch-cu130"),
        (["NVIDIA H200, 9.0, 535.183.01"], "paddle-cu126", "torch-cu128"),
        ([BLACKWELL], "paddle-cu129", "torch-cu128"),
        (["NVIDIA B200, 10.0, 580.95.05"], "paddle-cu129", "torch-cu130"),
        (["NVIDIA RTX A4000, 8.6, 570.133.07", BLACKWELL], "paddle-cu129", "torch-cu128"),
        ([TURING, HOPPER], "paddle-cu129", "torch-cu130"),
    ],
)
def test_a_card_gets_paddle_if_its_index_answers_and_else_pytorch(
    choose, monkeypatch, index, cards, with_index, without
):
    assert choose(*cards)[0] == with_index
    monkeypatch.setenv("SLUICE_PADDLE_INDEX", f"{index}/nothing")
    build, reason = choose(*cards)
    assert build == without
    assert "index does not answer (HTTP Error 404" in reason
    assert any(card.partition(",")[0] in reason for card in cards if card != TURING)


@pytest.mark.parametrize("state", ["refusing", "silent", "stale"])
def test_an_index_that_cannot_supply_paddle_gives_pytorch(choose, monkeypatch, index, state):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if state == "silent":
            server.listen()
        host = index if state == "stale" else f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("SLUICE_PADDLE_INDEX", f"{host}/{state}")
        build, reason = choose(HOPPER)
        assert build == "torch-cu130" and "Paddle's index" in reason
        with pytest.raises(SystemExit, match="can name a mirror"):
            choose(HOPPER, flags="--runtime paddle")


def test_no_card_gets_the_cpu_and_one_with_no_driver_is_pointed_out(choose, tmp_path):
    assert choose() == ("cpu", "there is no NVIDIA card, so Sluice will run on the CPU.")
    (slot := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x030200\n")
    build, reason = choose()
    assert build == "cpu" and "NOT ON THE GPU" in reason and "Install NVIDIA's driver" in reason


@pytest.mark.parametrize(
    ("output", "status", "fix"),
    [
        ("NVIDIA A100-PCIE-40GB, 8.0, 515.105.01", 0, "driver 515) is too old. Install 525"),
        ("NVIDIA B200, 10.0, 565.57.01", 0, "Install 570"),
        ('Field "compute_cap" is not a valid field to query.', 2, "525 or newer"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "version mismatch"),
        ("NVIDIA A100, [N/A], 550.54.15", 0, "lists no card"),
        (TURING, 0, "need compute capability 8.0"),
    ],
)
def test_a_card_that_cannot_be_used_gets_the_cpu_with_the_cause(choose, output, status, fix):
    build, reason = choose(output, status=status)
    assert build == "cpu" and "NOT ON THE GPU" in reason and fix in reason


def test_the_variable_and_the_flags_override_the_choice(choose, monkeypatch):
    assert choose(HOPPER, flags="--port 1 --device=cpu")[0] == "cpu"
    assert choose(HOPPER, flags="--runtime torch")[0] == "torch-cu130"
    for wish, build in [("torch", "torch-cu128"), ("cpu", "cpu"), ("paddle-cu126", "paddle-cu126")]:
        monkeypatch.setenv("SLUICE_BUILD", wish)
        assert choose(BLACKWELL)[0] == build
    assert "takes the build paddle-cu129" in choose(BLACKWELL)[1]
    monkeypatch.setenv("SLUICE_BUILD", "torch")
    assert choose()[0] == "torch-cu130"
    monkeypatch.setenv("SLUICE_BUILD", "cuda")
    with pytest.raises(SystemExit, match="must be one of: cpu, paddle, torch"):
        choose(HOPPER)


def test_one_environment_goes_from_build_to_build(monkeypatch, tmp_path, index):
    project = tmp_path / "a project"
    for folder in ("scripts", "requirements", "kernels/runtime"):
        shutil.copytree(ROOT / folder, project / folder)
    (project / "requirements/base.txt").write_text("")
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "backend.py").write_text(BACKEND)
    entry = {"sluice_llm-1.dist-info/entry_points.txt": "[console_scripts]\nsluice=lister:main"}
    write_wheel(project, "sluice-llm", "1", "paddlepaddle", files=entry | {"lister.py": LISTER})
    venv.create(project / ".venv", symlinks=True)  # with our pip, as a new one takes seconds
    (site,) = project.glob(".venv/lib/*/site-packages")
    (site / "pip").symlink_to(Path(sysconfig.get_path("purelib"), "pip"))
    (project / ".venv/bin/pip").touch(0o755)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # which, as pip reads it, turns that off

    def run(script, *arguments):
        done = subprocess.run([project / "scripts" / script, *arguments], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip(), done.stderr.decode()

    show_cards(monkeypatch, tmp_path, TURING)
    assert run("serve", "m")[0] == "paddlepaddle=3.3.1 sluice-llm=1 serve m"

    show_cards(monkeypatch, tmp_path, BLACKWELL)
    installed, said = run("serve", "m", "--port", "1")
    assert installed == (
        "cuda-bindings=12.9.4 nvidia-nccl-cu12=1 paddlepaddle-gpu=3.3.1+cu129 sluice-llm=1 "
        "triton=3.6.0 serve m --port 1"
    )
    assert "paddle-cu129 build: it suits NVIDIA GeForce RTX 5090" in said and "Downloading" in said

    run("setup", "speech")
    monkeypatch.setenv("SLUICE_PADDLE_INDEX", f"{index}/broken")
    installed, said = run("serve", "m")
    assert "soxr=1" in installed and "paddlepaddle=" not in installed
    assert said.startswith("Using the paddle-cu129 build") and said.count("\n") == 1

    (project / ".venv/installed-build").write_text("paddle-cu126\n")  # which the card cannot run
    show_cards(monkeypatch, tmp_path, "NVIDIA B200, 10.0, 580.95.05")
    installed, said = run("serve", "m")
    assert installed == (
        "cuda-bindings=13.0.3 paddlepaddle=3.3.1 sluice-llm=1 soxr=1 torch=2.11.0 triton=3.6.0 "
        "serve m"
    )
    assert "Paddle could not be installed" in said
