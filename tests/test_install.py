"""Sluice as users install it: outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from sluice.kernels.runtime.builds import BUILDS
from tests.server import serving
from tests.support import need_program

ROOT = Path(__file__).parents[1]
PACKAGED = ("kernels", "services", "shared")


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def requirements(name):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return [text for line in lines if (text := line.partition("#")[0].strip())]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, less what git ignores, as the one commit of a new repository."""
    git, copy = need_program("git"), tmp_path_factory.mktemp("repository")
    listing = run(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ("-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run(git, *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def install(source, folder):
    """Make an environment with Sluice of its own and our libraries. Return its `sluice`."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source, cwd=folder)
    # A folder named in a .pth file is not searched for more, so our editable Sluice stays out.
    (site,) = folder.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    modules = ["sluice", *(f"sluice.{name}" for name in PACKAGED)]
    code = f"import {', '.join(modules)}; print({', '.join(m + '.__file__' for m in modules)})"
    assert run(python, "-c", code, cwd=folder).count(str(site)) == len(modules)
    return folder / "bin" / "sluice"


def test_the_wheel_holds_every_source_file_and_no_bare_package(repository, wheel):
    sources = run("git", "ls-files", *PACKAGED, cwd=repository).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"sluice/{name.removeprefix('services/entry/')}" for name in sources}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_sluice_serves_the_openai_client(route, request, smollm2_folder, tmp_path):
    if route == "wheel":
        source = request.getfixturevalue("wheel")
    else:
        source = f"git+{request.getfixturevalue('repository').as_uri()}"
    command = [install(source, tmp_path)]
    with serving(smollm2_folder, "--served-model-name", "smol", command=command) as server:
        reply = server.client.chat.completions.create(
            model="smol",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
        )
    assert "Paris" in reply.choices[0].message.content


def test_the_base_requirements_are_the_projects_dependencies_less_paddle():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert requirements("base.txt") == [d for d in declared if not d.startswith("paddlepaddle")]


@pytest.mark.parametrize("name", [build.requirements for build in BUILDS])
def test_a_gpu_route_builds_on_the_base_and_never_brings_the_cpu_paddle(name):
    lines = requirements(name)
    assert "-r base.txt" in lines
    paddles = [line for line in lines if line.startswith("paddlepaddle")]
    assert all(line.startswith("paddlepaddle-gpu") for line in paddles)
