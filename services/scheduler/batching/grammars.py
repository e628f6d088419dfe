"""Which grammars the worker holds. A request is admitted only once its grammar is among them.

    first use ─▶ queued ──Compile──▶ compiling ──Compiled──▶ ready ──unused, oldest: Forget──▶ gone

The worker compiles beside its step loop and keeps what it is told to, so this is the cache's index.
A grammar stays queued while its tenant, or the worker, holds too many bytes of its kind.

The requests on one compiled copy share its lexer, which makes one mask at a time, and fails for all
once it has too many states. So a busy grammar is compiled several times, and never for two tenants.

A request whose shared copy fails, or makes its masks too slowly for a step to wait, goes on with a
private one. The worker makes that copy's masks beside the step loop, and the row sits steps out:

    a token ──Advance──▶ the worker makes the next mask ──Compiled──▶ the row runs in a step
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from msgspec.structs import replace

from sluice.services.scheduler.request import Request
from sluice.shared.grammar.sizes import LARGE_GRAMMAR, compiled_bytes
from sluice.shared.protocol.messages import Advance, Compile, Compiled, Forget

MAX_COPIES = 8  # of a grammar that is not large
MAX_COMPILING = 16  # of a tenant, of each kind: their sizes are not known yet
MAX_TENANT_BYTES = 2**28  # in use, of each kind
MAX_USED_BYTES = 2**30  # likewise, over all tenants
MAX_UNUSED = 64
MAX_UNUSED_BYTES = 2**26
PRIVATE_BYTES = 2**22  # what a private copy counts for at least
BYTES_A_TOKEN = 2**14  # by which a lexer grows in a string with a maxLength

GrammarKind = Literal[
    "small", "large", "private"
]  # each has its own budget, so none blocks another
Order = Compile | Advance | Forget


@dataclass(eq=False)
class Copy:
    """One compiled copy of a grammar in the worker, and the requests that use it."""

    id: int
    tenant: str
    text: str
    kind: GrammarKind
    size: int  # estimated bytes
    state: Literal["queued", "compiling", "advancing", "ready"] = "queued"
    users: dict[str, Request] = field(default_factory=dict)
    served: int = 0  # tokens, of requests that have left it
    advanced: int = -1  # of a private copy: the output tokens that its last mask follows


class GrammarIndex:
    """Tells the worker which grammars to compile and to forget, and knows which are ready."""

    def __init__(self, incarnation: str) -> None:
        self._incarnation = incarnation
        self._ids = count()
        self._copies: dict[int, Copy] = {}
        self._on_offer: dict[tuple[str, str], list[Copy]] = {}  # by tenant and text
        self._private: dict[int | None, Copy] = {}
        self._queued: dict[int, Copy] = {}  # oldest first
        self._may_start = False  # whether anything has changed for those
        self._unused: dict[int, int] = {}  # bytes by id, oldest first
        self._messages: list[Order] = []

    def hold(self, request: Request) -> None:
        if (text := request.params.grammar) is None:
            return
        copies = self._on_offer.setdefault((request.tenant, text), [])
        copy = min(copies, key=lambda copy: len(copy.users), default=None)
        if copy is None or (copy.users and len(copies) < MAX_COPIES and copy.kind == "small"):
            text = copy.text if copy else text
            kind: GrammarKind = "small" if len(text) < LARGE_GRAMMAR else "large"
            copies.append(copy := self._queue(request.tenant, text, kind, compiled_bytes(text)))
        request.params = replace(request.params, grammar=copy.text)  # one string for all choices
        self._use(copy, request)

    def release(self, request: Request) -> None:
        if request.grammar is None:
            return
        copy = self._copies[request.grammar]
        del copy.users[request.id]
        copy.served += request.num_output
        if copy.users:
            return
        self._may_start = True
        size = copy.size + copy.served * BYTES_A_TOKEN
        is_on_offer = copy in self._on_offer.get((copy.tenant, copy.text), [])
        if copy.state != "ready" or not is_on_offer or size > MAX_UNUSED_BYTES:
            self._forget(copy)
            return
        self._unused[copy.id] = size
        while len(self._unused) > MAX_UNUSED or sum(self._unused.values()) > MAX_UNUSED_BYTES:
            self._forget(self._copies[next(iter(self._unused))])

    def retry(self, request: Request) -> bool:
        """Move a request whose mask failed or was late to a private copy. False if it had one."""
        if request.grammar is None or request.grammar in self._private:
            return False
        shared = self._copies[request.grammar]
        self._withdraw(shared)
        self.release(request)
        copy = self._queue(shared.tenant, shared.text, "private", max(shared.size, PRIVATE_BYTES))
        self._private[copy.id] = copy
        self._use(copy, request)
        return True

    def is_ready(self, request: Request) -> bool:
        if request.grammar is None:
            return True
        copy = self._copies[request.grammar]
        return copy.state == "ready" and (
            copy.kind != "private" or copy.advanced == request.num_output
        )

    def runnable(self, decodes: list[Request]) -> list[Request]:
        """The decoding requests, less those on private copies whose next mask is not made yet."""
        if not self._private:
            return decodes
        return [
            request
            for request in decodes
            if request.grammar not in self._private
            or (request.planned < len(request.tokens) and self.is_ready(request))
        ]

    def settle(self, compiled: Compiled) -> list[Request]:
        """Take the worker's answer. Return the requests that it dooms, for the caller to end."""
        copy = self._copies.get(compiled.grammar)
        if copy is None or compiled.incarnation != self._incarnation:
            return []
        if compiled.error is not None:
            return list(copy.users.values())
        if copy.state == "compiling":
            copy.size = max(copy.size, compiled_bytes(copy.text, compiled.cpu_time))
            self._may_start = True
        copy.state = "ready"
        return []

    def take_messages(self) -> list[Order]:
        if self._queued and self._may_start:
            self._start_compiling()
        self._may_start = False
        for copy in self._private.values():
            [request] = copy.users.values()
            if copy.state == "ready" and copy.advanced < request.num_output:
                tokens = request.tokens[request.prompt_length + max(copy.advanced, 0) :]
                copy.state, copy.advanced = "advancing", request.num_output
                self._messages.append(Advance(self._incarnation, copy.id, tokens))
        messages, self._messages = self._messages, []
        return messages

    def _start_compiling(self) -> None:
        """Send the queued copies that there is room for. Tenants that hold least go first."""
        held: Counter[tuple[str, GrammarKind]] = Counter()
        compiling: Counter[tuple[str, GrammarKind]] = Counter()
        total: Counter[GrammarKind] = Counter()
        for copy in self._copies.values():
            if copy.users and copy.state != "queued":
                held[copy.tenant, copy.kind] += copy.size
                total[copy.kind] += copy.size
                compiling[copy.tenant, copy.kind] += copy.state == "compiling"
        for copy in sorted(self._queued.values(), key=lambda c: held[c.tenant, c.kind]):
            own = copy.tenant, copy.kind
            if (
                compiling[own] < MAX_COMPILING
                and held[own] < MAX_TENANT_BYTES
                and total[copy.kind] < MAX_USED_BYTES
            ):
                held[own] += copy.size
                total[copy.kind] += copy.size
                compiling[own] += 1
                self._queued.pop(copy.id).state = "compiling"
                self._messages.append(Compile(self._incarnation, copy.id, copy.text, copy.tenant))

    def _queue(self, tenant: str, text: str, kind: GrammarKind, size: int) -> Copy:
        copy = Copy(next(self._ids), tenant, text, kind, size)
        self._copies[copy.id] = self._queued[copy.id] = copy
        self._may_start = True
        return copy

    def _use(self, copy: Copy, request: Request) -> None:
        self._unused.pop(copy.id, None)
        copy.users[request.id] = request
        request.grammar = copy.id

    def _withdraw(self, copy: Copy) -> None:
        key = copy.tenant, copy.text
        if others := [other for other in self._on_offer.pop(key, []) if other is not copy]:
            self._on_offer[key] = others

    def _forget(self, copy: Copy) -> None:
        self._withdraw(copy)
        del self._copies[copy.id]
        self._unused.pop(copy.id, None)
        self._private.pop(copy.id, None)
        if self._queued.pop(copy.id, None) is None:
            self._messages.append(Forget(copy.id))
