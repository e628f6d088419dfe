"""install.py EXTRA [SERVE_ARGUMENT...]: install Sluice into this environment, with a fitting build.

scripts/setup runs it with the Python of .venv. The extra `base` chooses the build, and any other
keeps the one that is there. Every build also runs on the CPU.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
import tomllib
import urllib.request
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

ROOT, ENVIRONMENT = Path(__file__).resolve().parents[1], Path(sys.prefix)
sys.path.insert(0, str(ROOT))

from kernels.runtime.builds import BUILDS, Build, Survey, survey_cards  # noqa: E402

PADDLE_INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
INDEX = (os.environ.get("SLUICE_PADDLE_INDEX") or PADDLE_INDEX).rstrip("/")
INDEX_SECONDS = 10
CPU = Build("cpu", "base.txt", 0, 0)
STAMP = ENVIRONMENT / "installed-build"  # a build's name, and then its requirements

Choice = tuple[Build, str]  # with the reason


def main(extra: str, *serve_arguments: str) -> None:
    if extra != "base":
        choices = iter([(installed_build(), f"for the extra `{extra}`")])
    else:
        choices = choose(*read_wishes(serve_arguments))
    for build, reason in choices:
        if is_current(build, extra):
            return say(f"Using the {build.name} build: {reason}")
        say(f"Installing Sluice into .venv, with the {build.name} build: {reason}")
        if install(build, extra):
            return say(f"Installed the {build.name} build.")
    sys.exit("The install failed, as pip says above. SLUICE_BUILD can name another build, or cpu.")


def read_wishes(serve_arguments: tuple[str, ...]) -> tuple[str, str]:
    """Return the build or the framework that is asked for, if any, and what asks for it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("device", "runtime"):
        parser.add_argument(f"--{name}", default=os.environ.get(f"SLUICE_{name.upper()}"))
    flags, _ = parser.parse_known_args(serve_arguments)
    if wish := os.environ.get("SLUICE_BUILD"):
        known = ["cpu", "paddle", "torch", *(build.name for build in BUILDS)]
        if wish not in known:
            sys.exit(f"SLUICE_BUILD is {wish!r}, and must be one of: {', '.join(known)}.")
        return wish, "SLUICE_BUILD"
    if flags.device == "cpu":
        return installed_build().name, "--device cpu"
    return (flags.runtime, "--runtime") if flags.runtime in ("paddle", "torch") else ("", "")


def choose(wish: str, source: str) -> Iterator[Choice]:
    """Yield the build to install, and after it the one to try if that install fails."""
    survey, installed = survey_cards(), installed_build()
    for build in (CPU, *BUILDS):
        if build.name == wish:
            fits = build in survey.builds or source != "SLUICE_BUILD"
            yield build, f"{source} asks for it. {'' if fits else survey.advice()}".rstrip()
            return
    builds = [build for build in survey.builds if wish in ("", build.framework)]
    if not builds and source == "SLUICE_BUILD":  # as on a machine that installs for another
        yield from choose(next(build.name for build in BUILDS if build.framework == wish), source)
        return
    if not builds:
        yield installed, _why_on_the_cpu(survey)
        return
    reason = f"it suits {survey.cards[0]}" + (f", and {source} asks for {wish}." if wish else ".")
    if installed in builds:
        yield installed, reason
        return
    best = {build.framework: build for build in reversed(builds)}
    if paddle := best.get("paddle"):
        problem = ask_index(paddle)
        if not problem:
            yield paddle, f"{reason} Paddle's index answers."
        elif wish:
            sys.exit(f"{problem} SLUICE_PADDLE_INDEX can name a mirror of it.")
        reason += f" {problem or 'Paddle could not be installed.'}"
    if torch := best.get("torch"):
        yield torch, reason


def _why_on_the_cpu(survey: Survey) -> str:
    if survey.obstacle:
        return f"Sluice will run on the CPU, and NOT ON THE GPU. {survey.obstacle}"
    return "there is no NVIDIA card, so Sluice will run on the CPU."


def ask_index(build: Build) -> str:
    """Return why Paddle's index cannot supply a build, or nothing if it can."""
    url = f"{INDEX}/{build.name.partition('-')[2]}/paddlepaddle-gpu/"
    problems = [f"Paddle's index does not answer within {INDEX_SECONDS} s."]

    def ask() -> None:
        try:
            with urllib.request.urlopen(url, timeout=INDEX_SECONDS) as reply:
                is_listed = b"paddlepaddle_gpu-3.3" in reply.read()
            problems.append("" if is_listed else "Paddle's index lists no paddlepaddle-gpu 3.3.")
        except Exception as error:
            problems.append(f"Paddle's index does not answer ({error}).")

    say("Asking Paddle's index for paddlepaddle-gpu...")
    # The socket's timeout covers neither the name's lookup nor a reply that trickles.
    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(INDEX_SECONDS)
    return problems[-1]


def installed_build() -> Build:
    name = STAMP.read_text().partition("\n")[0] if STAMP.exists() else ""
    return next((build for build in BUILDS if build.name == name), CPU)


def stamps(build: Build, extra: str) -> dict[Path, str]:
    """Return the files that mark an install as done, with their text."""
    marks = {ENVIRONMENT / f"installed-{extra}": (ROOT / "pyproject.toml").read_text()}
    return marks if build is CPU else marks | {STAMP: f"{build.name}\n{requirements_of(build)}"}


def requirements_of(build: Build) -> str:
    return (ROOT / "requirements" / build.requirements).read_text()


def is_current(build: Build, extra: str) -> bool:
    marks = stamps(build, extra).items()
    return build == installed_build() and all(p.exists() and p.read_text() == t for p, t in marks)


def install(build: Build, extra: str) -> bool:
    """Install Sluice with a build, in place of any other. Return False if pip fails."""
    if build != installed_build() or not STAMP.exists():
        remove_other_build(build)
    if build is not CPU:
        say("It is a download of some gigabytes.")
        headers = Path(sysconfig.get_path("include"), "Python.h")
        if not headers.exists() or not any(map(shutil.which, ("gcc", "clang"))):
            say("Triton will need a C compiler and Python's headers: apt install gcc python3-dev")
    listed = shlex.split(requirements_of(build).replace(PADDLE_INDEX, INDEX), comments=True)
    if build.framework == "paddle":  # Sluice's own dependencies would bring the CPU's Paddle
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = [] if extra == "base" else project["optional-dependencies"][extra]
        is_done = pip("install", *listed, *extras) and pip("install", "--no-deps", "-e", "..")
    else:
        sluice = ".." if extra == "base" else f"..[{extra}]"
        is_done = pip("install", *(["--quiet"] if build is CPU else listed), "-e", sluice)
    for path, text in stamps(build, extra).items() if is_done else ():
        path.write_text(text)
    return is_done


def remove_other_build(build: Build) -> None:
    """Uninstall what a build would collide with: two Paddles, or two CUDAs, share their files."""
    names = {(found.name or "").lower().replace("_", "-") for found in metadata.distributions()}
    unwanted = set()
    if build.framework == "paddle" or "paddlepaddle-gpu" in names:
        unwanted |= {"paddlepaddle", "paddlepaddle-gpu"}
    if build is not CPU or STAMP.exists():
        unwanted |= {"torch", *(name for name in names if name.startswith(("nvidia-", "cuda-")))}
    if unwanted & names:
        # An install that is cut short must not pass for a whole one.
        for stamp in list(ENVIRONMENT.glob("installed-*")):
            stamp.unlink()
        pip("uninstall", "--yes", *sorted(unwanted & names))


def pip(*arguments: str) -> bool:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, cwd=ROOT / "requirements", stdout=sys.stderr).returncode == 0


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
