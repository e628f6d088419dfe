"""Each of the two ways in which children die with their parent works without the other."""

import subprocess
import sys

import psutil
import pytest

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
