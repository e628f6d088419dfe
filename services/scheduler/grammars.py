"""Which grammars the worker holds. A request is admitted only once its grammar is among them.

    first use ──Compile──▶ compiling ──Compiled──▶ ready ──unused, oldest first: Forget──▶ gone

The worker compiles beside its step loop and keeps what it is told to, so this is the cache's index.
"""

from dataclasses import dataclass, field
from itertools import count

from sluice.services.scheduler.request import Request
from sluice.shared.messages import Compile, Compiled, Forget

MAX_UNUSED = 64


@dataclass
class Grammar:
    id: int
    text: str
    ready: bool = False
    users: dict[str, Request] = field(default_factory=dict)


class GrammarIndex:
    def __init__(self, incarnation: str) -> None:
        self._incarnation = incarnation
        self._ids = count()
        self._by_text: dict[str, Grammar] = {}
        self._by_id: dict[int, Grammar] = {}
        self._unused: dict[int, None] = {}  # oldest first
        self._messages: list[Compile | Forget] = []

    def hold(self, request: Request) -> None:
        if (text := request.params.grammar) is None:
            return
        if (grammar := self._by_text.get(text)) is None:
            grammar = Grammar(next(self._ids), text)
            self._by_text[text] = self._by_id[grammar.id] = grammar
            self._messages.append(Compile(self._incarnation, grammar.id, text))
        self._unused.pop(grammar.id, None)
        grammar.users[request.id] = request
        request.grammar = grammar.id

    def release(self, request: Request) -> None:
        if request.grammar is None or (grammar := self._by_id.get(request.grammar)) is None:
            return
        del grammar.users[request.id]
        if grammar.users:
            return
        if not grammar.ready:
            self._forget(grammar)  # the worker may not have begun it
            return
        self._unused[grammar.id] = None
        if len(self._unused) > MAX_UNUSED:
            self._forget(self._by_id[next(iter(self._unused))])

    def is_ready(self, request: Request) -> bool:
        return request.grammar is None or self._by_id[request.grammar].ready

    def settle(self, compiled: Compiled) -> list[Request]:
        """Take the worker's answer. Return the requests that it dooms, for the caller to end."""
        grammar = self._by_id.get(compiled.grammar)
        if grammar is None or compiled.incarnation != self._incarnation:
            return []
        grammar.ready = compiled.error is None
        return [] if grammar.ready else list(grammar.users.values())

    def take_messages(self) -> list[Compile | Forget]:
        messages, self._messages = self._messages, []
        return messages

    def _forget(self, grammar: Grammar) -> None:
        del self._by_text[grammar.text], self._by_id[grammar.id]
        self._unused.pop(grammar.id, None)
        self._messages.append(Forget(grammar.id))
