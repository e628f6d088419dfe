"""Reads a pickle's opcodes as data. Nothing in it is imported or called."""

import contextlib
import pickletools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sluice.shared.errors import SluiceError
from sluice.shared.protocol.pushes import ITEM_BYTES, SentTensor

MAX_PICKLE_BYTES = 1 << 24
MAX_ITEMS = 1 << 16  # of a list or a tuple, in which a repeat takes only two bytes
MAX_DIMENSIONS = 8
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1"),
    *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"),
}
TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class PickledName:
    """A class, a function or a dtype that a pickle names, without its module."""

    name: str


@dataclass(eq=False)
class PickledCall:
    """A call that a pickle asks for, and the attributes that it would then set."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None


def read_pickle(data: bytes, names: Collection[str]) -> Any:
    """Return a pickle's value, refusing it if it names anything but `names`."""
    if len(data) > MAX_PICKLE_BYTES:
        raise SluiceError(f"The trainer's pickle has more than {MAX_PICKLE_BYTES} bytes.")
    stack = PickleStack(names)
    with expecting("a pickle"):
        for opcode, argument, _ in pickletools.genops(data):
            stack.apply(opcode.name, argument)
        (value,) = stack.values
    return value


@contextlib.contextmanager
def expecting(what: str) -> Iterator[None]:
    """Turn a failure to take the trainer's data apart into an error that says what was expected."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SluiceError(f"What the trainer sent is not {what}.") from error


def pickled_tensor(name: Any, dtype: Any, shape: Any) -> SentTensor:
    """Describe a tensor by its pickled name, torch.dtype and torch.Size, or raise ValueError."""
    if not isinstance(name, str) or not isinstance(dtype, PickledName):
        raise ValueError
    if dtype.name not in ITEM_BYTES or shape.name != "Size":
        raise ValueError
    return SentTensor(name, dtype.name, counts(shape.arguments[0]))


def counts(values: Any) -> tuple[int, ...]:
    """Return a few numbers that can be sizes or offsets, or raise ValueError."""
    if len(values) > MAX_DIMENSIONS or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError
    return tuple(values)


class PickleStack:
    """The pickle machine, with only the opcodes that protocols 4 and 5 use for plain objects."""

    def __init__(self, names: Collection[str]) -> None:
        self.values: list[Any] = []
        self._names = names
        self._marks: list[int] = []
        self._memo: list[Any] = []

    def apply(self, opcode: str, argument: Any) -> None:
        values = self.values
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in LITERALS:
                values.append(argument)
            case _ if opcode in CONSTANTS:
                values.append(CONSTANTS[opcode])
            case "MEMOIZE":
                self._memo.append(values[-1])
            case "BINGET" | "LONG_BINGET":
                values.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(values))
            case "EMPTY_LIST":
                values.append([])
            case "EMPTY_DICT":
                values.append({})
            case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                values.append(tuple(self._take(TUPLE_SIZES.get(opcode))))
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                values[-1].extend(items)
                _require_few(values[-1])
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                # Hashing a tuple that nests references to itself takes exponential time.
                if not all(isinstance(key, str | PickledName) for key in items[::2]):
                    raise ValueError
                values[-1].update(zip(items[::2], items[1::2], strict=True))
            case "STACK_GLOBAL":
                values.append(self._named(*self._take(2)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._take(2)
                values.append(PickledCall(function.name, arguments))
            case "BUILD":
                state = values.pop()
                values[-1].state = state
            case _:
                raise SluiceError(f"The trainer's pickle has the unexpected opcode {opcode}.")

    def _take(self, count: int | None) -> list[Any]:
        """Pop the last `count` values, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self.values) - count
        if start < 0:
            raise ValueError
        taken, self.values[start:] = self.values[start:], []
        _require_few(taken)
        return taken

    def _named(self, module: Any, name: Any) -> PickledName:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError
        if name not in self._names:
            raise SluiceError(f"The trainer's pickle names {module:.80}.{name:.80}: refused.")
        return PickledName(name)


def _require_few(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise SluiceError(f"The trainer's pickle has a list of more than {MAX_ITEMS} items.")
