"""Numbers and vectors inside a kernel. Python's operators on them emit LLVM instructions.

Floats are fp32, and no instruction carries a fast-math flag, so LLVM never reorders a sum.
Integers are 64 bits wide, and 32 in a vector. A scalar that meets a vector is repeated.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from llvmlite import ir

FLOAT, DOUBLE, HALF = ir.FloatType(), ir.DoubleType(), ir.HalfType()
BIT, BYTE, SHORT, INT, LONG = map(ir.IntType, (1, 8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()


def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: "Number") -> "Value":
        a, b = self.alike(other)
        emit = getattr(self.builder, on_floats if a.is_float else on_integers)
        return self.new(emit(b.code, a.code) if swap else emit(a.code, b.code))

    return method


def _comparison(sign: str) -> Callable[..., Any]:
    def method(self: "Value", other: "Number") -> "Value":
        a, b = self.alike(other)
        emit = self.builder.fcmp_ordered if a.is_float else self.builder.icmp_signed
        return self.new(emit(sign, a.code, b.code))

    return method


class Value:
    """A scalar or a vector in a kernel's code."""

    def __init__(self, builder: ir.IRBuilder, code: ir.Value) -> None:
        self.builder = builder
        self._code = code
        self.type = code.type

    @property
    def code(self) -> ir.Value:
        return self._code

    @property
    def lanes(self) -> int:
        """The number of lanes, or 0 for a scalar."""
        return getattr(self.type, "count", 0)

    @property
    def element(self) -> ir.Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", swap=True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swap=True)
    __floordiv__, __mod__ = _binary("", "udiv"), _binary("", "urem")  # never of a negative
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: branch with `when`")

    def new(self, code: ir.Value) -> "Value":
        return Value(self.builder, code)

    def like(self, number: "Number") -> "Value":
        """Convert a number to this value's type."""
        if not isinstance(number, Value):
            number = float(number) if self.is_float else int(number)
            number = self.new(ir.Constant(self.element, number))
        number = number.to(self.element)
        return number.repeat(self.lanes) if self.lanes and not number.lanes else number

    def alike(self, other: "Number") -> tuple["Value", "Value"]:
        if isinstance(other, Value) and other.lanes > self.lanes:
            return other.like(self), other
        return self, self.like(other)

    def to(self, element: ir.Type, signed: bool = True) -> "Value":
        """Converts among floats, among integers, and from an integer to a float."""
        if element == self.element:
            return self.new(self.code)
        if self.is_float:
            name = "fpext" if element == DOUBLE or self.element == HALF else "fptrunc"
        elif not isinstance(element, ir.IntType):
            name = "sitofp"
        elif element.width < self.element.width:
            name = "trunc"
        else:
            name = "sext" if signed and self.element != BIT else "zext"
        return self.new(getattr(self.builder, name)(self.code, self._shaped(element)))

    def bits_as(self, element: ir.Type) -> "Value":
        return self.new(self.builder.bitcast(self.code, self._shaped(element)))

    def repeat(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.type, 1), None)
        one = self.new(self.builder.insert_element(empty, self.code, INT(0)))
        return one.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks among this vector's lanes and, counted after them, the other's."""
        order = ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes))
        second = self if other is None else other
        return self.new(self.builder.shuffle_vector(self.code, second.code, order))

    def where(self, condition: "Value", otherwise: "Number") -> "Value":
        a, b = self.alike(otherwise)
        return self.new(self.builder.select(condition.code, a.code, b.code))

    def max(self, other: "Number") -> "Value":
        """Take the larger. If either is NaN, this and `min` give the other operand, as x86 does."""
        return self.where(self > other, other)

    def min(self, other: "Number") -> "Value":
        return self.where(self < other, other)

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce a vector to a scalar, by halves."""
        value: Value = self
        while (half := value.lanes // 2) >= 1:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return self.new(self.builder.extract_element(value.code, INT(0)))

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def apply(self, intrinsic: str, *others: "Number") -> "Value":
        """Call one of LLVM's functions on floats, such as sqrt, fabs, log or fmuladd."""
        name = f"llvm.{intrinsic}.{mangled(self.type)}"
        operands = [self.code, *(self.like(other).code for other in others)]
        return self.new(call(self.builder, name, self.type, *operands))

    def _shaped(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element


Number = Value | float


class Variable(Value):
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        super().__init__(first.builder, reserve(first.builder, first.type))
        self.type = first.type
        self.set(first)

    @property
    def code(self) -> ir.Value:
        return self.builder.load(self._code, typ=self.type)

    def get(self) -> Value:
        """Read the variable's current value."""
        return self.new(self.code)

    def set(self, value: Number) -> None:
        self.builder.store(self.like(value).code, self._code)

    def __iadd__(self, other: Number) -> Self:  # type: ignore[misc]
        self.set(self + other)
        return self

    def add_product(self, a: Value, b: Number) -> None:
        """Add a * b, as a fused multiply-add on any processor that has one."""
        self.set(self.like(a).apply("fmuladd", b, self))


def reserve(builder: ir.IRBuilder, kind: ir.Type, count: int | None = None) -> ir.Value:
    """Reserve stack memory once, in the function's first block, which is there for that alone."""
    entry = ir.IRBuilder(builder.function.entry_basic_block)
    entry.position_at_start(entry.block)
    room = entry.alloca(kind, count)
    room.type, room.align = POINTER, 64 if count else None
    return room


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an intrinsic, or a function of the C library."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


def mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name
