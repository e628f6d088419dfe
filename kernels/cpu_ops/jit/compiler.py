"""From a kernel's Python to machine code in this process, by way of a cache on disk.

The cache is the user's, so the install may be read-only. Without one, each start compiles anew.
"""

import contextlib
import hashlib
import inspect
import os
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir

from sluice.kernels.cpu_ops.jit.language import Array, Kernel
from sluice.kernels.cpu_ops.jit.target import Target
from sluice.kernels.cpu_ops.jit.values import DOUBLE, FLOAT, LONG, POINTER, VOID, Value

Definition = Callable[..., None]  # (kernel, task, *arguments, **constants)
SIGNATURE = ir.FunctionType(VOID, [POINTER, LONG, LONG])  # the arguments, the task, the thread
MOST_ARGUMENTS = 21
COMMAND_WORDS = 3 + MOST_ARGUMENTS  # before them: the code, the tasks, and whether to share those


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's machine code, and the format of a command that runs it."""

    address: int
    command: struct.Struct
    library: Any  # the code lives as long as this


@cache
def load(definition: Definition, target: Target, **constants: Any) -> CompiledKernel:
    identity = definition.__module__, definition.__name__, sorted(constants.items()), target
    key = hashlib.sha256(_version() + repr(identity).encode()).hexdigest()
    name, jit = f"{definition.__name__}-{key[:32]}", _jit()
    if (code := _read(name)) is None:
        machine = target_machine(target)
        code = machine.emit_object(optimised(definition, target, machine, constants))
        _write(name, code)
    linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = linker.export_symbol("kernel").link(jit, f"{name}-{os.urandom(4).hex()}")
    words = "".join("d" if kind == "real" else "q" for kind in _argument_kinds(definition))
    command = struct.Struct(f"3q{words}{8 * (MOST_ARGUMENTS - len(words))}x")
    return CompiledKernel(library["kernel"], command, library)


def target_machine(target: Target) -> llvm.TargetMachine:
    _jit()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        target.cpu, target.features, opt=3, reloc="pic", codemodel="small"
    )


def optimised(
    definition: Definition, target: Target, machine: llvm.TargetMachine, constants: dict[str, Any]
) -> llvm.ModuleRef:
    source = ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(source, SIGNATURE, "kernel")
    function.attributes.add("nounwind")
    k = Kernel(function, target)
    words = Array(k, function.args[0], "int64")
    arguments = [_argument(k, words[n], kind) for n, kind in enumerate(_argument_kinds(definition))]
    definition(k, Value(k.builder, function.args[1]), *arguments, **constants)
    k.builder.ret_void()

    module = llvm.parse_assembly(str(source))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorised and unrolled as they are written.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sluice" / "kernels"


def _argument_kinds(definition: Definition) -> list[str]:
    _, _, *parameters = inspect.signature(definition).parameters.values()
    return [p.annotation.__metadata__[0] for p in parameters if p.kind != p.KEYWORD_ONLY]


def _argument(k: Kernel, word: Value, kind: str) -> Value | Array:
    if kind == "real":
        return word.bits_as(DOUBLE).to(FLOAT)
    return word if kind == "size" else k.array(word, kind)


@cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@cache
def _version() -> bytes:
    """Hash all that kernels are made from: this package, and the constants that it imports."""
    kernels = Path(__file__).parents[2]
    folders = kernels, kernels.parent / "shared"
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for path in (path for folder in folders for path in sorted(folder.rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.digest()


def _read(name: str) -> bytes | None:
    try:
        stored = (cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # the latter where a user has no home
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def _write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (folder := cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(folder / name)
