"""`pytest --lanes`, on small suites of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import still_running, wait_for

ROOT = Path(__file__).parents[1]
HEAD = """
import os, pathlib, time, warnings, pytest

def note(text):
    with open("notes", "a") as notes:
        print(text, os.getpid(), file=notes)

def wait_for_note(text):
    while not os.path.exists("notes") or text not in pathlib.Path("notes").read_text():
        time.sleep(0.02)
"""


@pytest.fixture
def start(tmp_path):
    """Takes pytest's flags and the test files by name, and gives the running pytest."""
    started = []

    def start(flags, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(HEAD + source)
        (tmp_path / "pytest.ini").touch()
        command = [sys.executable, "-m", "pytest", "-p", "tests.lanes", *flags.split()]
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def notes(folder):
    """Each note's text and process."""
    path = folder / "notes"
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def test_a_free_lane_takes_all_that_waits_behind_a_slow_test(start, tmp_path):
    source = """
@pytest.mark.parametrize("n", range(9))
def test(n):
    for other in range(1, 9) if n == 0 else []:
        wait_for_note(f"n{other}")
    note(f"n{n}")
"""
    run = start("--lanes=2 --deal=tests", test_a=source)
    assert " 9 passed in " in run.communicate()[0] and run.returncode == 0
    assert sorted(text for text, _ in notes(tmp_path)) == [f"n{n}" for n in range(9)]


def test_a_file_stays_in_one_lane_and_in_order_with_its_fixtures(start, tmp_path):
    source = """
@pytest.fixture(scope="module")
def server():
    note(f"{__name__}:up")
    yield
    note(f"{__name__}:down")

@pytest.mark.parametrize("n", range(2))
def test(server, n):
    note(f"{__name__}:{n}")
"""
    files = dict.fromkeys(["test_a", "test_b", "test_c"], source)
    run = start("--lanes=2", **files)
    assert " 6 passed in " in run.communicate()[0] and run.returncode == 0
    for name in files:
        texts, pids = zip(*(one for one in notes(tmp_path) if name in one[0]), strict=True)
        assert texts == tuple(f"{name}:{event}" for event in ("up", 0, 1, "down"))
        assert len(set(pids)) == 1


def test_a_test_that_hangs_fails_with_its_place_and_the_rest_run(start):
    source = """
def test_hangs():
    wait_for_note("never")

def test_passes():
    pass
"""
    output = start("--lanes=1 --deal=tests --lane-timeout=1", test_a=source).communicate()[0]
    assert " 1 passed, 1 error in " in output and "in wait_for_note" in output


def test_failures_and_crashes_are_in_one_summary_and_spare_the_later_tests(start):
    source = """
def test_fails():
    os.environ["SPOILED"] = "1"
    assert 6 * 7 == 43

def test_is_not_spoiled():
    assert "SPOILED" not in os.environ

def test_crashes():
    os.abort()

@pytest.fixture
def crashes_later():
    yield
    os._exit(0)

def test_crashes_in_its_teardown(crashes_later):
    pass

def test_warns():
    warnings.warn("take care")

def test_skips():
    pytest.skip()
"""
    run = start("--lanes=1 --deal=tests", test_a=source)
    output = run.communicate()[0]
    assert " 1 failed, 3 passed, 1 skipped, 1 warning, 2 errors in " in output
    assert "assert (6 * 7) == 43" in output and "take care" in output
    assert "status -6" in output and "in test_crashes" in output
    assert run.returncode == 1


@pytest.mark.parametrize(
    "source",
    [
        "import no_such_module",
        "@pytest.mark.parametrize('pid', [os.getpid()])\ndef test(pid): pass",
        "if os.getsid(0) == os.getpid(): os._exit(0)\ndef test(): pass",
        "",
    ],
    ids=["an import fails", "a lane has other tests", "a lane dies at its start", "no tests"],
)
def test_tests_that_cannot_be_run_fail_the_run(start, source):
    run = start("--lanes=1", test_a=source)
    assert "passed" not in run.communicate()[0] and run.returncode != 0


def test_a_run_that_is_stopped_shows_its_failures_and_what_hung_and_cleans_up(start, tmp_path):
    source = """
def test_fails():
    assert 6 * 7 == 43

def test_hangs():
    try:
        note("hanging")
        wait_for_note("never")
    finally:
        note("cleaned")
"""
    run = start("--lanes=1 -v", test_a=source)
    output = ""
    while "FAILED" not in output:
        output += run.stdout.read(1) or pytest.fail(output)
    ((_, pid),) = wait_for(lambda: notes(tmp_path), "the second test")
    lane = psutil.Process(int(pid))
    run.send_signal(signal.SIGTERM)
    output = run.stdout.read()
    assert "Unfinished: test_a.py::test_hangs" in output and "assert (6 * 7) == 43" in output
    assert run.wait() == pytest.ExitCode.INTERRUPTED
    assert notes(tmp_path)[-1] == ("cleaned", pid) and not still_running([lane])
