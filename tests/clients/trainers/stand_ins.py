"""What the drivers put in the place of a cluster, of card-only packages, and of a card."""

import contextlib
import ctypes
import importlib.abc
import importlib.machinery
import ipaddress
import os
import socket
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import MagicMock

import torch

LOOPBACK = "127.0.0.1"
HAS_CARD = torch.cuda.is_available()


def stay_on_loopback():
    """Make Python's sockets refuse other hosts: trainers probe one to learn their own address."""

    def refuse(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
            if host != "localhost" and not ipaddress.ip_address(host).is_loopback:
                raise OSError(f"The tests reach loopback only, and not {host}.")

    sys.addaudithook(refuse)


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


class EmptyModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, value := MagicMock(name=f"{self.__name__}.{name}"))
        return value


class EmptyPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return EmptyModule(spec.name)

    def exec_module(self, module):
        pass


def leave_out(*packages):
    """Let these packages be imported, as mocks."""
    sys.meta_path.insert(0, EmptyPackages(packages))


class ThreadActor:
    """A Ray actor: its methods run in order, beside the caller."""

    def __init__(self, kind, *arguments, **options):
        self._instance, self._thread = kind(*arguments, **options), ThreadPoolExecutor(1)

    def __getattr__(self, name):
        method = getattr(self._instance, name)
        return types.SimpleNamespace(remote=partial(self._thread.submit, method))


def ray_in_threads():
    """Stand in for a Ray cluster of one machine."""
    leave_out("ray")
    import ray

    def remote(kind=None, **options):
        if kind is None:
            return remote
        kind.remote, kind.options = partial(ThreadActor, kind), lambda **_: kind
        return kind

    def get(futures):
        return [f.result() for f in futures] if isinstance(futures, list) else futures.result()

    ray.remote, ray.get = remote, get
    ray._private.services.get_node_ip_address = lambda: LOOPBACK


class IdleStream:
    """A CUDA stream or event, where all work is done by the time that it is called for."""

    cuda_stream = 0

    def __init__(self, *arguments, **options):
        pass

    record = synchronize = wait_stream = __init__


def cpu_as_card():
    """With no card, let vLLM's NCCL code send from host memory, to VLLM_NCCL_SO_PATH's library."""
    if HAS_CARD:
        return
    from vllm.distributed.device_communicators import pynccl

    library = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"])
    functions = pynccl.NCCLLibrary.exported_functions
    functions[:] = [function for function in functions if hasattr(library, function.name)]
    pynccl.current_stream = IdleStream
    torch.cuda.Stream = torch.cuda.current_stream = torch.Event = IdleStream
    torch.cuda.stream = torch.accelerator.device_index = lambda _: contextlib.nullcontext()
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
