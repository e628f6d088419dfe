"""Running the Triton kernels in tests: on a card if there is one, else in Triton's interpreter."""

import dataclasses
import functools
import os
import sys
from importlib.util import find_spec

import numpy as np
from ml_dtypes import bfloat16

from sluice.kernels import fp8
from tests.support import missing


def prepare_triton(runtime):
    """Choose Triton's interpreter if there is no card. Call this before any kernel is imported."""
    if not find_spec("triton"):
        missing("Triton is not installed")
    if runtime.device.kind == "cuda":
        return
    assert "triton" not in sys.modules, "Triton was imported before the interpreter was chosen"
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    # It copies PyTorch tensors to the host and back. Ours are there already.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda self, *args: None

    # It holds a scalar as an array of one element, which NumPy 2.4 will not turn into an index.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index

    # It neither rounds to the nearest FP8 or bf16 value nor saturates, as a card does.
    convert = interpreter._convert_float

    def convert_float(values, source, target, rounding):
        if target.is_fp8():
            return fp8.narrow(values).view(np.uint8)
        if source.is_fp8():
            return fp8.widen(values).astype(f"float{target.primitive_bitwidth}")
        if target.is_bf16():
            return values.astype(bfloat16).view(np.uint16)
        if source.is_bf16():
            return values.view(bfloat16).astype(np.float32)
        return convert(values, source, target, rounding)

    interpreter._convert_float = convert_float

    # It holds bf16 as integers, and would multiply those. Other arithmetic in bf16 stays wrong.
    dot = interpreter.InterpreterBuilder.create_dot

    def create_dot(self, a, b, *rest):
        a, b = (self.cast_impl(x, tl.float32) if x.dtype.is_bf16() else x for x in (a, b))
        return dot(self, a, b, *rest)

    interpreter.InterpreterBuilder.create_dot = create_dot
    np.seterr(all="ignore")  # masked lanes may overflow, as they do unseen on a card
    spare_repeated_work(interpreter)


def spare_repeated_work(interpreter):
    """Halve the interpreter's time, by leaving out work that changes no result."""
    # It checks each integer sum for overflow, and drops the answer unless it is in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches triton.language at every launch and call. No kernel is compiled in this process.
    patch_language, modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (
        np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar)
    )


def product_in_order(builder, a, b, total, *_):
    """Stand in for the interpreter's `create_dot`, adding in order as tensor cores do."""
    left, right = (fp8.widen(x.data) if x.dtype.is_fp8() else x.data for x in (a, b))
    terms = np.multiply(left.T[:, :, None], right[:, None, :], dtype=total.data.dtype)
    return type(total)(sum(terms, total.data), total.dtype.scalar)
