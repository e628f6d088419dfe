"""Each of the two ways in which children die with their parent works without the other."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from sluice.services.cli.serve import exec_child
from tests.support import still_running, wait_for

PARENT = """
import sys
from sluice.services.cli.serve.children import Children
with Children() as children:
    children.start("child", ["/bin/sh", "-c", sys.argv[1]], {}, str)
    sys.stdin.read()
"""


def start_parent(script):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", PARENT, script], **pipes)


def test_a_grandchild_dies_with_a_killed_parent():
    with start_parent("sleep 60 & echo $!; wait") as parent:
        grandchild = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        wait_for(lambda: not still_running([grandchild]), "the grandchild to die")


@pytest.mark.skipif(sys.platform != "linux", reason="the parent-death signal is Linux's")
def test_a_child_dies_with_its_parent_even_if_the_guard_was_killed_first():
    with start_parent("echo $$; exec sleep 60") as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        (guard,) = set(psutil.Process(parent.pid).children()) - {child}
        guard.kill()
        wait_for(lambda: not still_running([guard]), "the guard to die")
        parent.kill()
        wait_for(lambda: not still_running([child]), "the child to die")


def test_starting_a_child_runs_no_python_between_fork_and_exec():
    """Another thread may hold a lock at the fork, which the child would then wait for for ever."""
    script = "import os; os.register_at_fork(after_in_child=lambda: os.write(1, b'forked '))\n"
    command = [sys.executable, "-c", script + PARENT, "echo started"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"


def test_a_child_ignores_the_terminals_stop_but_not_a_broken_pipe():
    with start_parent("kill -s TTOU $$; sh -c 'kill -s PIPE $$'; echo $?") as parent:
        assert int(parent.stdout.readline()) == 128 + signal.SIGPIPE


def test_a_child_whose_parent_died_before_it_was_tied_to_it_does_not_run():
    command = [sys.executable, "-I", "-S", exec_child.__file__, str(os.getppid()), "echo", "ran"]
    ended = subprocess.run(command, capture_output=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (1, b"", b"")
