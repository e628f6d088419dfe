"""What the admin routes and their aliases share: field types, memory tags and a base class."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from sluice.services.gateway.admin.weight_sources import allowed_source
from sluice.services.gateway.control import changes
from sluice.services.gateway.control.operations import Operator
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute
from sluice.shared.protocol.control import MEMORY_TAGS, Control, MemoryTag
from sluice.shared.settings import Settings

PRINTABLE = r"^[^\x00-\x1f\x7f]*(?!\n)$"  # `$` alone would let a last line break through
WeightSource = Annotated[str, Meta(min_length=1, max_length=4096, pattern=PRINTABLE)]
WeightVersion = Annotated[str, Meta(min_length=1, max_length=256, pattern=PRINTABLE)]
RequestIds = Annotated[list[str], Meta(max_length=100_000)]
Level = Literal[1, 2]

ALIAS_TIMEOUT = 3600.0  # for its turn and its preparation
# The graphs go and come with the pool, as they hold its address.
TAGS: dict[str, MemoryTag | None] = {
    "weights": "weights",
    "weight": "weights",
    "kv_cache": "kv_cache",
    "cuda_graph": None,
}


class AdminRoutes:
    """The base of one family of admin routes: Sluice's own, or another server's aliases."""

    def __init__(self, operator: Operator, settings: Settings) -> None:
        self.operator = operator
        self.settings = settings

    def routes(self) -> list[HttpRoute]:
        raise NotImplementedError

    async def control(self) -> Control:
        return (await self.operator.sql(self.operator.ledger.read))[0]

    async def finish(self, change: changes.Change) -> None:
        """Run a change to its end, as an alias's client takes a 2xx for done and may not retry."""
        await self.operator.run(change, ALIAS_TIMEOUT, patient=True)

    def source(self, name: str, param: str) -> str:
        return allowed_source(name, self.settings.allowed_weight_sources, param)

    def weight_version(self, control: Control) -> str | None:
        versions = (status.control.weight_version for status in self.operator.fleet.fit)
        return control.weights.version if control.weights else next(filter(None, versions), None)


def memory_tags(tags: Iterable[str] | None) -> tuple[MemoryTag, ...]:
    """Parse the memory tags of a sleep or a wake. None means all; commas may part several."""
    names = [name.strip() for tag in tags or () for name in tag.split(",") if name.strip()]
    if unknown := [name for name in names if name not in TAGS]:
        raise ApiError(f"There is no tag {unknown[0]!r}. Use weights or kv_cache.", "tags")
    return tuple(part for part in MEMORY_TAGS if not names or part in map(TAGS.get, names))
