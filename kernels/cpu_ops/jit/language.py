"""What a kernel is written with: arrays, loops and branches, over llvmlite's builder.

A kernel is a Python function that runs once, to emit its code. So Python's own `for` and `if`
unroll and specialise, while `k.range` and `k.when` are the loops and branches of the result:

    def double(k: Kernel, token: Value, x: Floats, width: SizeArgument) -> None:
        for vec in k.slices(width):
            (x + token * width)[vec] *= 2
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from llvmlite import ir

from sluice.kernels.cpu_ops.jit import formats
from sluice.kernels.cpu_ops.jit.target import Target
from sluice.kernels.cpu_ops.jit.values import (
    FLOAT,
    INT,
    LONG,
    POINTER,
    VOID,
    Number,
    Value,
    Variable,
    call,
    mangled,
    reserve,
)
from sluice.kernels.runtime.base import FP8, NUMPY_TYPES

CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class VectorSlice:
    """A vector's worth of elements. Those outside the mask read as 0, and are not written."""

    start: Value
    lanes: int
    mask: Value | None = None

    def keep(self, vector: Value, otherwise: Number) -> Value:
        return vector if self.mask is None else vector.where(self.mask, otherwise)


class Array:
    """A typed pointer in a kernel. Whatever floats it holds, they are read and written as fp32."""

    def __init__(self, k: "Kernel", code: ir.Value, dtype: str) -> None:
        self.k = k
        self.code = code
        self.dtype = dtype
        self.element = formats.STORED_AS[dtype]

    def __add__(self, count: Number) -> "Array":
        offset = self.k.number(count).code
        return Array(
            self.k, self.k.builder.gep(self.code, [offset], False, "", self.element), self.dtype
        )

    def __getitem__(self, at: Number | VectorSlice) -> Value:
        return formats.widen(self.stored(at), self.dtype, self.k.target.has_half)

    def __setitem__(self, at: Number | VectorSlice, value: Number) -> None:
        k, value = self.k, self.k.number(value)
        value = formats.to_fp8(value) if self.dtype == FP8 else value.to(self.element)
        if not isinstance(at, VectorSlice):
            k.builder.store(value.code, (self + at).code, align=1)
            return
        value, address = value if value.lanes else value.repeat(at.lanes), (self + at.start).code
        if at.mask is None:
            k.builder.store(value.code, address, align=1)
        else:
            name = f"llvm.masked.store.{mangled(value.type)}.p0"
            call(k.builder, name, VOID, value.code, address, INT(1), at.mask.code)

    def stored(self, at: Number | VectorSlice) -> Value:
        builder = self.k.builder
        if not isinstance(at, VectorSlice):
            return Value(builder, builder.load((self + at).code, align=1, typ=self.element))
        kind, address = ir.VectorType(self.element, at.lanes), (self + at.start).code
        if at.mask is None:
            return Value(builder, builder.load(address, align=1, typ=kind))
        name, zeros = f"llvm.masked.load.{mangled(kind)}.p0", ir.Constant(kind, None)
        return Value(builder, call(builder, name, kind, address, INT(1), at.mask.code, zeros))

    def of(self, dtype: str) -> "Array":
        return Array(self.k, self.code, dtype)

    @property
    def address(self) -> Value:
        return Value(self.k.builder, self.k.builder.ptrtoint(self.code, LONG))

    @property
    def given(self) -> Value:
        """Whether the launch passed this array. It passes 0 for one that it does not have."""
        return self.address != 0

    def prefetch(self, count: int, level: int = 2) -> None:
        """Prefetch `count` elements into a level of the cache. The address need not be valid."""
        for start in range(0, count, CACHE_LINE // NUMPY_TYPES[self.dtype].itemsize):
            address = (self + start).code
            call(self.k.builder, "llvm.prefetch.p0", VOID, address, INT(0), INT(4 - level), INT(1))


# The types of a kernel's arguments. It takes its constants by keyword.
Floats = Annotated[Array, "float32"]
Ints = Annotated[Array, "int32"]
SizeArgument = Annotated[Value, "size"]
Real = Annotated[Value, "real"]


class Kernel:
    """The builder of one kernel's code: its constants, variables, loops and branches."""

    def __init__(self, function: ir.Function, target: Target) -> None:
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.target = target
        self.lanes = target.lanes
        self.thread = Value(self.builder, function.args[-1])  # from 0, for scratch memory

    def number(self, x: Number) -> Value:
        if isinstance(x, Value):
            return x
        return Value(self.builder, FLOAT(x) if isinstance(x, float) else LONG(int(x)))

    def variable(self, first: Number) -> Variable:
        return Variable(self.number(first))

    def vector(self, first: Number = 0.0) -> Variable:
        value = self.number(first)
        return Variable((value if value.is_float else value.to(INT)).repeat(self.lanes))

    def array(self, address: Value, dtype: str) -> Array:
        return Array(self, self.builder.inttoptr(address.code, POINTER), dtype)

    def local(self, count: int, dtype: str = "float32") -> Array:
        return Array(self, reserve(self.builder, formats.STORED_AS[dtype], count), dtype)

    def call(self, name: str, result: ir.Type, *operands: Value | Array) -> Value:
        return Value(self.builder, call(self.builder, name, result, *(x.code for x in operands)))

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.code)

    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().code, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Number, end: Number, step: Number = 1) -> Iterator[Value]:
        index = self.variable(start)
        for _ in self.repeat_while(partial(index.__lt__, end)):
            yield index.get()
            index += step

    def indices(self, start: Number) -> Value:
        """Make the vector start, start + 1 and so on."""
        steps = ir.Constant(ir.VectorType(INT, self.lanes), list(range(self.lanes)))
        return Value(self.builder, steps) + start

    def slice(self, start: Number, end: Number | None = None) -> VectorSlice:
        whole = end is None or (
            isinstance(start, int) and isinstance(end, int) and start + self.lanes <= end
        )
        mask = None if whole else self.indices(start) < end
        return VectorSlice(self.number(start), self.lanes, mask)

    def slices(self, end: Number, start: Number = 0) -> Iterator[VectorSlice]:
        """Loop over a range in whole vectors, then a masked one. The body is emitted for both."""
        whole = end - (end - start) % self.lanes
        for first in self.range(start, whole, self.lanes):
            yield self.slice(first)
        with self.when(self.number(whole) < end):
            yield self.slice(whole, end)


def exp(x: Value) -> Value:
    """Compute exp within two units of the last place. It is 0 below -87, and flat from 88."""
    limited = x.like(88.0).min(x)
    shifter = 1.5 * 2**23  # adding it rounds to an integer, which the sum's last bits then hold
    shifted = limited.apply("fmuladd", math.log2(math.e), shifter)
    power, rough = shifted - shifter, 355 / 512  # ln 2, in so few bits that the product is exact
    rest = power.apply("fmuladd", rough - math.log(2), power.apply("fmuladd", -rough, limited))
    series = x.like(1 / math.factorial(7))
    for degree in reversed(range(7)):
        series = series.apply("fmuladd", rest, 1 / math.factorial(degree))
    scale = ((shifted.bits_as(INT) + 127) << 23).bits_as(FLOAT)
    return x.like(0).where(x < -87, series * scale)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(0 - x))


def sums(vectors: list[Value]) -> Value:
    """Sum each of `lanes` vectors, all in the same order, and return the vector of those sums."""
    lanes, stride = len(vectors), 1
    while len(vectors) > 1:  # x86 shuffles fastest within four lanes, so those come first
        if stride < 4:
            low = [(n & ~3) + 2 * (n & 1) + lanes * (n >> 1 & 1) for n in range(lanes)]
            high = [n + 1 for n in low]
        else:
            low = [n - stride + lanes if n & stride else n for n in range(lanes)]
            high = [n + stride for n in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, stride = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs], stride * 2
    return vectors[0]
