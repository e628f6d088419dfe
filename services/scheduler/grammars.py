"""Which grammars the worker holds. A request is admitted only once its grammar is among them.

    first use ──Compile──▶ compiling ──Compiled──▶ ready ──unused, oldest first: Forget──▶ gone

The worker compiles beside its step loop and keeps what it is told to, so this is the cache's index.

The requests on one compiled copy share its lexer, which makes one mask at a time, and fails for all
once it has too many states. So a busy grammar is compiled several times, and a request that fails
on a shared copy goes on with a private one.
"""

from dataclasses import dataclass, field
from itertools import count

from sluice.services.scheduler.request import Request
from sluice.shared.messages import Compile, Compiled, Forget

MAX_UNUSED = 64
MAX_COPIES = 8
HUGE = 1 << 16  # characters; such a grammar is slow to compile, so it has one shared copy


@dataclass(eq=False)
class Copy:
    id: int
    text: str
    private: bool
    ready: bool = False
    users: dict[str, Request] = field(default_factory=dict)


class GrammarIndex:
    def __init__(self, incarnation: str) -> None:
        self._incarnation = incarnation
        self._ids = count()
        self._copies: dict[int, Copy] = {}
        self._on_offer: dict[str, list[Copy]] = {}  # by text: those that take new requests
        self._unused: dict[int, None] = {}  # oldest first
        self._messages: list[Compile | Forget] = []

    def hold(self, request: Request) -> None:
        if (text := request.params.grammar) is None:
            return
        copies = self._on_offer.setdefault(text, [])
        copy = min(copies, key=lambda copy: len(copy.users), default=None)
        if copy is None or (copy.users and len(copies) < MAX_COPIES and len(text) < HUGE):
            copies.append(copy := self._compile(text, private=False))
        self._use(copy, request)

    def release(self, request: Request) -> None:
        if request.grammar is None:
            return
        copy = self._copies[request.grammar]
        del copy.users[request.id]
        if copy.users:
            return
        if not copy.ready or copy not in self._on_offer.get(copy.text, []):
            self._forget(copy)
            return
        self._unused[copy.id] = None
        if len(self._unused) > MAX_UNUSED:
            self._forget(self._copies[next(iter(self._unused))])

    def retry(self, request: Request) -> bool:
        """Move a request whose matcher failed to a private copy. False if it had one already."""
        if request.grammar is None or (copy := self._copies[request.grammar]).private:
            return False
        self._withdraw(copy)
        self.release(request)
        self._use(self._compile(copy.text, private=True), request)
        return True

    def is_ready(self, request: Request) -> bool:
        return request.grammar is None or self._copies[request.grammar].ready

    def settle(self, compiled: Compiled) -> list[Request]:
        """Take the worker's answer. Return the requests that it dooms, for the caller to end."""
        copy = self._copies.get(compiled.grammar)
        if copy is None or compiled.incarnation != self._incarnation:
            return []
        copy.ready = compiled.error is None
        return [] if copy.ready else list(copy.users.values())

    def take_messages(self) -> list[Compile | Forget]:
        messages, self._messages = self._messages, []
        return messages

    def _compile(self, text: str, private: bool) -> Copy:
        copy = Copy(next(self._ids), text, private)
        self._copies[copy.id] = copy
        self._messages.append(Compile(self._incarnation, copy.id, text))
        return copy

    def _use(self, copy: Copy, request: Request) -> None:
        self._unused.pop(copy.id, None)
        copy.users[request.id] = request
        request.grammar = copy.id

    def _withdraw(self, copy: Copy) -> None:
        if others := [other for other in self._on_offer.pop(copy.text, []) if other is not copy]:
            self._on_offer[copy.text] = others

    def _forget(self, copy: Copy) -> None:
        self._withdraw(copy)
        del self._copies[copy.id]
        self._unused.pop(copy.id, None)
        self._messages.append(Forget(copy.id))
