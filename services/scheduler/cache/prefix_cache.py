"""The prefix cache: which of a request's blocks exist already, and which it offers to others."""

from sluice.services.scheduler.cache.block_keys import extend_keys
from sluice.services.scheduler.cache.blocks import BlockPool
from sluice.services.scheduler.cache.tiers import Tiers
from sluice.services.scheduler.request import Request


class PrefixCache:
    """Finds a request's cached prefix, and publishes the blocks that it fills."""

    def __init__(
        self, pool: BlockPool, block_size: int, root_key: bytes | None, tiers: Tiers
    ) -> None:
        """With no root key, nothing is cached."""
        self._pool = pool
        self._block_size = block_size
        self._root_key = root_key
        self._tiers = tiers
        self._computing: dict[bytes, Request] = {}  # blocks of admitted prompts, until published

    def match(self, request: Request) -> list[int]:
        """The device blocks of the request's longest cached prefix. It awaits the next one."""
        if self._root_key is None:
            return []
        extend_keys(request.keys, self._root_key, request.salt, request.tokens, self._block_size)
        keys = request.keys[: request.skippable // self._block_size]
        hits = self._pool.match(keys)
        request.awaits = keys[len(hits)] if len(hits) < len(keys) else None
        return hits

    def is_coming(self, key: bytes | None) -> bool:
        """True if a running request is computing this block, or a transfer is fetching it."""
        return key in self._computing or key in self._tiers.transfers.awaited

    def begin(self, request: Request, hits: int) -> None:
        """Let others wait for the blocks that a request computes from now on."""
        request.published, request.may_publish = hits, self._root_key is not None
        for key in request.keys[hits:]:
            self._computing.setdefault(key, request)

    def publish(self, request: Request) -> None:
        """Offer the request's newly committed full blocks to later requests."""
        assert self._root_key is not None
        keys = request.keys
        extend_keys(keys, self._root_key, request.salt, request.tokens, self._block_size)
        # The drafts that this step has kept are computed, but not yet among the tokens.
        full = min(request.computed, len(request.tokens)) // self._block_size
        for index in range(request.published, full):
            self._pool.publish(
                request.blocks[index], keys[index], keys[index - 1] if index else b""
            )
            self._computing.pop(keys[index], None)
        self._tiers.offloader.add(keys[request.published : full])
        request.published = full

    def end(self, request: Request) -> None:
        """Let nobody wait for a request that gives up its row."""
        for key in request.keys[request.published :]:
            if self._computing.get(key) is request:
                del self._computing[key]
        if request.may_publish:
            self._tiers.offloader.end(request.keys[: request.published])

    def clear(self, running: list[Request]) -> None:
        """Running requests keep their KV, but publish no more: all of it stems from the old."""
        self._pool.forget()
        self._computing.clear()
        for request in running:
            request.may_publish = False

    def change_root(self, root_key: bytes | None, running: list[Request]) -> None:
        """Clear the cache, and key all later blocks by other weights."""
        self.clear(running)
        self._root_key = root_key
