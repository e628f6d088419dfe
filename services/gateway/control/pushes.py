"""A weight push, over as many HTTP calls as its trainer makes, through any of the gateways.

Until it ends, a push only fills the workers' sinks and holds no lock, so a trainer that dies blocks
nothing. Its end is an ordinary weight update, whose preparation seals the sinks.
"""

import contextlib
import time
import uuid
from typing import Any, Protocol, TypeVar

import msgspec
import redis.asyncio
from msgspec import Struct

from sluice.services.gateway.control import changes
from sluice.services.gateway.control.mirror import as_api_error
from sluice.services.gateway.control.push_calls import PushCaller, PushTarget
from sluice.services.gateway.http.errors import ApiError
from sluice.shared.bus import redis_keys
from sluice.shared.protocol.control import PUSH, Control
from sluice.shared.protocol.push_calls import PushAction, PushCall, PushProgress
from sluice.shared.protocol.pushes import PushOrder
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.settings import Settings, split_list

T = TypeVar("T")
UNSETTLED = redis_keys.push_note("unsettled")  # spares a resume the trip to the workers
FAIL_SECONDS = 1  # for the workers to hear that a push is off, before its trainer does


class OperationRunner(Protocol):
    """What a push needs of the Operator."""

    async def run(
        self, change: changes.Change, timeout: float, *, waits_its_turn: bool
    ) -> tuple[str, Control, bool]: ...
    async def replicas(self) -> list[ReplicaStatus]: ...
    async def log_failure(
        self, kind: str, arguments: dict[str, Any], began: float, error: str
    ) -> None: ...


class Pushes:
    """Takes pushes from their first call to their commit. Each method raises ApiError."""

    def __init__(
        self, operator: OperationRunner, client: redis.asyncio.Redis, settings: Settings
    ) -> None:
        self._operator = operator
        self._redis: Any = client
        self._caller = PushCaller(client)
        self._allowed = settings.allowed_weight_sources
        self._seconds = settings.weight_push_timeout

    def require_allowed(self) -> None:
        if self._allowed and "push" not in split_list(self._allowed):
            problem = "This server takes no pushed weights: --allowed-weight-sources lacks `push`."
            raise ApiError(problem, status=403, code="forbidden")

    async def world_size(self) -> int:
        """Count the ranks that will join a trainer's group."""
        return sum(target.ranks for target in await self._targets())

    async def send(self, order: PushOrder) -> None:
        """Have every rank carry out an order with no tensors. That calls off any open push."""
        await self._call("send", order=order)

    async def open(self, partial: bool = False) -> None:
        """Begin a push, in place of any other. In a partial one, what is not sent is kept."""
        await self._call("open", partial=partial)

    async def receive(self, order: PushOrder) -> None:
        """Receive tensors for the open push."""
        await self._call("receive", order=order)

    async def commit(self, version: str | None = None, abort: bool = False) -> None:
        """End the open push, and return once every replica serves it."""
        await self._commit(await self._call("end"), version, abort)

    async def receive_bucket(
        self, order: PushOrder, version: str | None = None, abort: bool = False
    ) -> None:
        """Receive tensors. Unless `open` began the push, it commits as soon as it is whole."""
        await self._commit(await self._call("bucket", order=order, version=version, abort=abort))

    async def receive_whole(self, order: PushOrder, version: str | None = None) -> None:
        """Receive all of the weights by one order, and commit them."""
        await self.open()
        await self.receive(order)
        await self.commit(version)

    async def settle(self) -> None:
        """Before a resume: commit an open push that is whole or partial, and discard any other."""
        with as_api_error():
            is_unsettled = await self._redis.delete(UNSETTLED)
        if is_unsettled:
            await self._commit(await self._call("settle"))

    async def remember(self, name: str, value: Struct | None) -> None:
        """Keep a value for later calls, which another gateway may take. None deletes it."""
        key = redis_keys.push_note(name)
        with as_api_error():
            if value is None:
                await self._redis.delete(key)
            else:
                await self._redis.set(key, msgspec.msgpack.encode(value))

    async def recall(self, name: str, kind: type[T]) -> T | None:
        with as_api_error():
            data = await self._redis.get(redis_keys.push_note(name))
        return None if data is None else msgspec.msgpack.decode(data, type=kind)

    async def _targets(self) -> list[PushTarget]:
        return await self._caller.targets(await self._operator.replicas())

    async def _call(self, action: PushAction, **fields: Any) -> PushProgress:
        self.require_allowed()
        call, began = PushCall(uuid.uuid4().hex, action, self._seconds, **fields), time.time()
        targets = await self._targets()
        try:
            if action in ("open", "bucket"):
                with as_api_error():
                    await self._redis.set(UNSETTLED, 1)
            return await self._caller.call(call, targets)
        except ApiError as error:
            with contextlib.suppress(ApiError):
                failed = call.id, str(error)
                fail = PushCall(uuid.uuid4().hex, "fail", FAIL_SECONDS, failed=failed)
                await self._caller.call(fail, await self._targets())
            with contextlib.suppress(ApiError):
                await self._operator.log_failure("push", {"call": action}, began, str(error))
            problem = f"{error} The served weights have not changed."
            raise ApiError(problem, status=error.status, code=error.code) from error

    async def _commit(
        self, progress: PushProgress, version: str | None = None, abort: bool = False
    ) -> None:
        if not progress.has_ended:
            return
        source, version = f"{PUSH}{progress.push}", version or progress.version
        change = changes.update_weights(source, version, abort or progress.abort)
        id, _, done = await self._operator.run(change, self._seconds, waits_its_turn=True)
        if not done:
            problem = (
                f"The push has committed as the operation {id}, but a replica has not applied it "
                f"within --weight-push-timeout, {self._seconds:g} s."
            )
            raise ApiError(problem, status=504, code="timeout")
