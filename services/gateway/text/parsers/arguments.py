"""Reads a call's arguments in a format's own syntax, and passes them on as a JSON object."""

from sluice.services.gateway.text.parsers.formats import (
    LiteralArguments,
    TaggedArguments,
    ToolFormat,
)
from sluice.services.gateway.text.parsers.literals import LiteralReader, ValueWriter, quoted
from sluice.services.gateway.text.parsers.message import SPACE
from sluice.services.gateway.text.parsers.scanner import ParserSteps, Scanner, Sink
from sluice.services.gateway.text.parsers.values import (
    ANY_TYPE,
    STRING,
    Schema,
    TypedValue,
    first_keys,
    types_of_argument,
)


def read_arguments(
    scanner: Scanner, form: ToolFormat, parameters: Schema, out: Sink, other: Sink
) -> ParserSteps[None]:
    """Write the arguments to `out`, and to `other` any text that stands between them."""
    if isinstance(syntax := form.arguments, LiteralArguments):

        def value(key: str, is_quoted: bool) -> ValueWriter:
            types = types_of_argument(parameters, key)
            if not is_quoted:
                return TypedValue(out, types | {"null"})
            return TypedValue(out, STRING if "string" in types else types)

        yield from LiteralReader(scanner, out, syntax.quote, form.end).read(value)
    elif (yield from scanner.peek()) == "{":
        yield from scanner.json_value(out)
    elif syntax:
        between: list[str] = []  # a stream has one item open at a time, so this waits for the call
        yield from TagReader(scanner, form, syntax, parameters).read(out, between.append)
        other("".join(between))
    else:
        out("{}")


class TagReader:
    """Reads arguments that stand in XML-like tags.

    Values have no escapes, and may hold the tags themselves. So a tag ends a value only if what
    follows it can follow it in a call.
    """

    def __init__(
        self, scanner: Scanner, form: ToolFormat, tags: TaggedArguments, parameters: Schema
    ) -> None:
        self._scanner = scanner
        self._tags = tags
        self._parameters = parameters
        # Models leave out the quotes around a key, or write single ones.
        self._key_start, self._key_end = tags.key_start.rstrip('"'), tags.key_end.strip('"\n')
        self._tail = form.after_arguments.strip() or form.end
        after_call = tuple(filter(None, [form.end, form.start, form.closing.strip()]))
        self._ends = (self._tail, *after_call)
        # A model may leave out a value's end tag. The next key or the call's end then shows it.
        self._unwritten = {
            key: tags.key_start.removeprefix(self._key_start) + key + tags.key_end.rstrip()
            for key in first_keys(parameters)
        }
        self._followers = {tags.value_end: (self._key_start, *self._ends), self._tail: after_call}

    def read(self, out: Sink, other: Sink) -> ParserSteps[None]:
        scanner, separator = self._scanner, ""
        out("{")
        while True:
            yield from scanner.skip(SPACE)
            marker = yield from scanner.until([self._key_start, *self._ends], other)
            if marker != self._key_start:
                out("}" if marker or not scanner.is_cut else "")
                return
            parts: list[str] = []
            yield from scanner.take(marker)
            marker = yield from scanner.until([self._key_end, "\n", *self._ends], parts.append)
            key = "".join(parts)
            if marker is None:
                out(separator + quoted(key.lstrip('"'))[:-1])
                return
            if marker != self._key_end:
                other(self._key_start + key)
                continue
            yield from scanner.take(marker)
            key = key.strip("\"' ") if self._key_start != self._tags.key_start else key
            out(f"{separator}{quoted(key)}: ")
            separator = ", "
            yield from self._value(key, out)

    def _value(self, key: str, out: Sink) -> ParserSteps[None]:
        scanner, tags = self._scanner, self._tags
        self._unwritten.pop(key, None)
        types = types_of_argument(self._parameters, key)
        if tags.string_start:
            yield from scanner.skip(SPACE)
            is_string = yield from scanner.take(tags.string_start)
            if tags.string_start != tags.json_start:
                is_json = not is_string and (yield from scanner.take(tags.json_start))
                types = STRING if is_string else ANY_TYPE - STRING if is_json else types
        yield from scanner.take(tags.pad)
        value = TypedValue(out, types)
        followers = self._followers | {self._key_start: tuple(self._unwritten.values())}
        markers = [pad + tag for tag in followers for pad in sorted({tags.pad, ""})]
        while marker := (yield from scanner.until(markers, value.add)):
            tag = marker.removeprefix(tags.pad)
            if (yield from scanner.sees(followers[tag], past=marker)):
                if tag == tags.value_end:
                    yield from scanner.take(marker)
                break
            yield from scanner.take(marker, value.add)
        value.end(cut=marker is None and scanner.is_cut)
