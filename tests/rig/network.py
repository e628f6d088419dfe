"""Machines of a test's own: network namespaces on one bridge, with no way out or in."""

import contextlib
import ctypes
import os
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support import need_program

CLONE_NEWNET = 0x40000000


class Network:
    """The namespace "hub" has the bridge. Each machine hangs on it by a cable."""

    def __init__(self, *machines):
        self._stem = f"sluice-{uuid.uuid4().hex[:8]}"
        self.addresses = {name: f"10.0.0.{n}" for n, name in enumerate(["hub", *machines], 1)}

    def __enter__(self):
        added = subprocess.run([need_program("ip"), "netns", "add", self._name("hub")], check=False)
        if added.returncode:
            pytest.skip("this user may not make network namespaces")
        self._ip("hub", "link add bridge0 type bridge")
        for machine, address in self.addresses.items():
            if machine != "hub":
                subprocess.run(["ip", "netns", "add", self._name(machine)], check=True)
                peer = f"peer name eth0 netns {self._name(machine)}"
                self._ip("hub", f"link add name {machine} up master bridge0 type veth {peer}")
            device = "bridge0" if machine == "hub" else "eth0"
            self._ip(machine, f"address add {address}/24 dev {device}")
            for link in (device, "lo"):
                self._ip(machine, f"link set dev {link} up")
        return self

    def __exit__(self, *_):
        for machine in self.addresses:
            subprocess.run(["ip", "netns", "delete", self._name(machine)], check=False)

    @contextlib.contextmanager
    def on(self, machine):
        """Move this thread to a machine, with the threads and processes that it starts there."""
        with Path("/proc/thread-self/ns/net").open() as here:
            with Path("/run/netns", self._name(machine)).open() as there:
                _enter(there)
            try:
                yield
            finally:
                _enter(here)

    @contextlib.contextmanager
    def cut_off(self, machine):
        """Unplug a machine: its packets vanish, and no connection is told."""
        self._ip("hub", f"link set dev {machine} nomaster")
        try:
            yield
        finally:
            self._ip("hub", f"link set dev {machine} master bridge0")

    def _name(self, machine):
        return f"{self._stem}-{machine}"

    def _ip(self, machine, command):
        subprocess.run(["ip", "-n", self._name(machine), *command.split()], check=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
