"""Checked grammars for requests: compiled once, in a process apart, and remembered."""

import asyncio
import hashlib
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import MAX_GRAMMAR_BYTES
from sluice.services.gateway.inputs.options import Options, StructuredOutputs
from sluice.services.gateway.text.grammar.builder import ReplyStructure
from sluice.services.gateway.text.grammar.check import Verdict
from sluice.services.gateway.text.grammar.checker_pool import CheckerPool

REMEMBERED = 256
REMEMBERED_BYTES = 2**24
KINDS = ("json", "regex", "choice", "grammar", "structural_tag")

Disconnected = Callable[[], Awaitable[None]]  # returns once the request's client has gone


@dataclass
class PendingCheck:
    """A grammar that is being compiled, and the number of requests that wait for it."""

    verdict: asyncio.Task[Verdict]
    callers: int = 0


class GrammarCache:
    """An LRU cache of the grammars that passed or failed their trial compilation."""

    def __init__(self, model_folder: Path, tokenizer_folder: Path, vocab_size: int) -> None:
        self._checkers = CheckerPool(model_folder, tokenizer_folder, vocab_size)
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()  # by digest, oldest first
        self._remembered_bytes = 0
        # By tenant too, so that no key waits for another's turn.
        self._pending: dict[tuple[str, bytes], PendingCheck] = {}

    async def for_options(
        self, options: Options, disconnected: Disconnected, tenant: str
    ) -> str | None:
        field, answer = answer_constraint(options)
        return (
            await self.for_structure(ReplyStructure(answer), field, disconnected, tenant)
            if answer
            else None
        )

    async def for_structure(
        self, structure: ReplyStructure, field: str, disconnected: Disconnected, tenant: str
    ) -> str:
        """Return the checked grammar for a reply's structure, or raise a 400.

        A function that is not strict is no cause for that, even if its schema is past a limit.
        """
        try:
            return await self._checked(structure, field, disconnected, tenant)
        except ApiError as error:
            if error.code != "invalid_grammar" or (calls := structure.calls) is None:
                raise
            schemas = calls.schemas | {name: {"type": "object"} for name in calls.not_strict}
            if schemas == calls.schemas:
                raise
        loosened = replace(structure, calls=replace(calls, schemas=schemas))
        return await self._checked(loosened, field, disconnected, tenant)

    async def _checked(
        self, structure: ReplyStructure, field: str, disconnected: Disconnected, tenant: str
    ) -> str:
        line = msgspec.json.encode(structure)
        if len(line) > MAX_GRAMMAR_BYTES:
            problem = f"The grammar has {len(line)} bytes; the most is {MAX_GRAMMAR_BYTES}."
            raise ApiError(problem, field, code="invalid_grammar")
        digest = hashlib.sha256(line).digest()
        verdict = self._verdicts.get(digest) or await self._check(
            line, digest, disconnected, tenant
        )
        self._remember(digest, verdict)
        if verdict.problem:
            raise ApiError(verdict.problem, field, code="invalid_grammar")
        return verdict.grammar

    async def _check(
        self, line: bytes, digest: bytes, disconnected: Disconnected, tenant: str
    ) -> Verdict:
        """Wait for a new grammar's verdict. The check is dropped when its last caller leaves."""
        if (pending := self._pending.get((tenant, digest))) is None:
            pending = PendingCheck(asyncio.create_task(self._checkers.check(line, tenant)))
            self._pending[tenant, digest] = pending
        pending.callers += 1
        left = asyncio.ensure_future(disconnected())
        try:
            await asyncio.wait([pending.verdict, left], return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                raise ApiError("The client closed the connection.")
            return pending.verdict.result()
        finally:
            left.cancel()
            pending.callers -= 1
            if not pending.callers:
                self._pending.pop((tenant, digest)).verdict.cancel()

    def _remember(self, digest: bytes, verdict: Verdict) -> None:
        if digest not in self._verdicts:
            self._verdicts[digest] = verdict
            self._remembered_bytes += sys.getsizeof(verdict.grammar)
        self._verdicts.move_to_end(digest)
        while len(self._verdicts) > REMEMBERED or self._remembered_bytes > REMEMBERED_BYTES:
            _, oldest = self._verdicts.popitem(last=False)
            self._remembered_bytes -= sys.getsizeof(oldest.grammar)


def answer_constraint(options: Options) -> tuple[str, StructuredOutputs | None]:
    """The field that constrains the answer, and its constraint, if there is one."""
    found = []
    for field, given in options.constraints().items():
        if given is None:
            continue
        kinds = sum(getattr(given, kind) is not None for kind in KINDS) + bool(given.json_object)
        found += [(field, given)] * kinds
        if not kinds and given != StructuredOutputs():
            raise ApiError(f"{field} needs one of {', '.join(KINDS)} and json_object.", field)
    if len(found) > 1:
        fields = " and ".join(dict(found))
        raise ApiError(f"Only one constraint can apply, but {fields} give more.", found[0][0])
    return found[0] if found else ("", None)
