"""Which grammars the worker compiles. One is loaded as its request arrives, and held to the end.

A grammar stays queued while its tenant, or the worker, holds too many bytes of its budget.

The requests on one compiled copy share its lexer, which makes one mask at a time, and fails for all
once it has too many states. So a busy grammar is compiled several times, and never for two tenants.

A request whose shared copy fails, or makes its masks too slowly for a step to wait, goes on with a
private one. The worker makes that copy's masks beside the step loop, and the row sits steps out:

    a token ──Advance──▶ the worker makes the next mask ──Loaded──▶ the row runs in a step
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, cast

from msgspec.structs import replace

from sluice.services.scheduler.attachments.table import AttachmentTable, Resident
from sluice.services.scheduler.request import Request
from sluice.shared.grammar.sizes import LARGE_GRAMMAR, compiled_bytes
from sluice.shared.protocol.attachments import Advance

MAX_COPIES = 8  # of a grammar that is not large
MAX_COMPILING = 16  # of a tenant, in each budget: their sizes are not known yet
MAX_TENANT_BYTES = 2**28  # in use, in each budget
MAX_USED_BYTES = 2**30  # likewise, over all tenants
MAX_UNUSED = 64
MAX_UNUSED_BYTES = 2**26
PRIVATE_BYTES = 2**22  # what a private copy counts for at least
BYTES_A_TOKEN = 2**14  # by which a lexer grows in a string with a maxLength

GrammarBudget = Literal["small", "large", "private"]  # apart, so that none blocks another


@dataclass(eq=False)
class Copy(Resident):
    """One compiled copy of a grammar. Its size is an estimate, in bytes."""

    budget: GrammarBudget = "small"
    served: int = 0  # tokens, of requests that have left it
    advanced: int = -1  # of a private copy: the output tokens that its last mask follows


class GrammarIndex:
    """Chooses each request's copy of its grammar, and says when there is room to compile it."""

    def __init__(self, table: AttachmentTable) -> None:
        self._table = table
        self._private: dict[int | None, Copy] = {}
        self._queued: dict[int, Copy] = {}  # oldest first
        self._may_start = False  # whether anything has changed for those

    def hold(self, request: Request) -> None:
        if (text := request.params.grammar) is None:
            return
        copies = cast(list[Copy], self._table.find("grammar", (request.tenant, text)))
        copy = min(copies, key=lambda copy: len(copy.users), default=None)
        if copy is None or (copy.users and len(copies) < MAX_COPIES and copy.budget == "small"):
            text = copy.source if copy else text
            budget: GrammarBudget = "small" if len(text) < LARGE_GRAMMAR else "large"
            copy = self._queue(request.tenant, text, budget, compiled_bytes(text))
        request.params = replace(request.params, grammar=copy.source)  # one string for all choices
        self._use(copy, request)

    def release(self, request: Request) -> None:
        if request.grammar is None:
            return
        table, copy = self._table, self._copy(request.grammar)
        copy.served += request.num_output
        table.leave(copy, request)
        if copy.users:
            return
        self._may_start = True
        self._private.pop(copy.id, None)
        self._queued.pop(copy.id, None)
        if copy.id in (unused := table.unused["grammar"]):
            unused[copy.id] += copy.served * BYTES_A_TOKEN
            if unused[copy.id] > MAX_UNUSED_BYTES:
                table.unload(copy)
            while len(unused) > MAX_UNUSED or sum(unused.values()) > MAX_UNUSED_BYTES:
                table.evict_oldest("grammar")

    def retry(self, request: Request) -> bool:
        """Move a request whose mask failed or was late to a private copy. False if it had one."""
        if request.grammar is None or request.grammar in self._private:
            return False
        shared = self._copy(request.grammar)
        self._table.withdraw(shared)
        self.release(request)
        copy = self._queue(shared.tenant, shared.source, "private", max(shared.size, PRIVATE_BYTES))
        self._private[copy.id] = copy
        self._use(copy, request)
        return True

    def is_ready(self, request: Request) -> bool:
        if request.grammar is None:
            return True
        copy = self._copy(request.grammar)
        return copy.state == "ready" and (
            copy.budget != "private" or copy.advanced == request.num_output
        )

    def is_masked_in_step(self, request: Request) -> bool:
        """False on a private copy, whose masks are made beside the step loop, one at a time."""
        return request.grammar not in self._private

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

    def see_compiled(self, copy: Resident, cpu_time: float) -> None:
        copy.size = max(copy.size, compiled_bytes(copy.source, cpu_time))
        self._may_start = True

    def write_orders(self) -> None:
        """Start the compilations that there is room for, and the private copies' next masks."""
        if self._queued and self._may_start:
            self._start_compiling()
        self._may_start = False
        for copy in self._private.values():
            [request] = copy.users.values()
            if copy.state == "ready" and copy.advanced < request.num_output:
                tokens = request.tokens[request.prompt_length + max(copy.advanced, 0) :]
                copy.state, copy.advanced = "advancing", request.num_output
                self._table.orders.append(Advance(self._table.incarnation, copy.id, tokens))

    def _start_compiling(self) -> None:
        """Tenants that hold least go first."""
        held: Counter[tuple[str, GrammarBudget]] = Counter()
        compiling: Counter[tuple[str, GrammarBudget]] = Counter()
        total: Counter[GrammarBudget] = Counter()
        for copy in self._table.by_id.values():
            if isinstance(copy, Copy) and copy.users and copy.state != "queued":
                held[copy.tenant, copy.budget] += copy.size
                total[copy.budget] += copy.size
                compiling[copy.tenant, copy.budget] += copy.state == "loading"
        for copy in sorted(self._queued.values(), key=lambda c: held[c.tenant, c.budget]):
            own = copy.tenant, copy.budget
            if (
                compiling[own] < MAX_COMPILING
                and held[own] < MAX_TENANT_BYTES
                and total[copy.budget] < MAX_USED_BYTES
            ):
                held[own] += copy.size
                total[copy.budget] += copy.size
                compiling[own] += 1
                self._table.load(self._queued.pop(copy.id))

    def _copy(self, id: int) -> Copy:
        return cast(Copy, self._table.by_id[id])

    def _queue(self, tenant: str, text: str, budget: GrammarBudget, size: int) -> Copy:
        id = next(self._table.ids)
        copy = Copy(id, "grammar", (tenant, text), text, tenant, size, budget=budget)
        self._table.add(copy, on_offer=budget != "private")
        self._queued[id], self._may_start = copy, True
        return copy

    def _use(self, copy: Copy, request: Request) -> None:
        self._table.use(copy, request)
        request.grammar = copy.id
