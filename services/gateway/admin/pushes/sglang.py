"""SGLang's push routes, which AReaL and slime call."""

import functools
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.admin.pushes.base import (
    Host,
    Port,
    PushRoutes,
    RankCount,
    Shape,
    TensorName,
    bare_host,
)
from sluice.services.gateway.admin.routes import PRINTABLE, WeightVersion
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.openapi import Handler
from sluice.services.gateway.http.routes import HttpRoute, json_reply
from sluice.shared.protocol.pushes import CopyShared, JoinGroup, LeaveGroup, ReceiveBucket

GroupName = Annotated[str, Meta(min_length=1, max_length=256, pattern=PRINTABLE)]
Selector = Literal["all", "target"]  # a draft head is among the target's weights


class SglangGroup(Struct, kw_only=True):
    """The name of a trainer's group."""

    group_name: GroupName = "weight_update_group"


class SglangJoin(SglangGroup, kw_only=True):
    """Where a trainer's group meets, and this server's place in it."""

    master_address: Host
    master_port: Port | Annotated[str, Meta(pattern=r"^[0-9]{1,5}$")]  # AReaL sends a string
    rank_offset: RankCount
    world_size: RankCount
    backend: Literal["nccl", "gloo"] = "nccl"


class SglangBucket(SglangGroup, kw_only=True):
    """What any bucket says of its update."""

    load_format: Literal["flattened_bucket"] | None = None
    weight_version: WeightVersion | None = None
    abort_all_requests: bool = False
    selector: Selector = "all"


class SglangBroadcast(SglangBucket, kw_only=True):
    """The tensors that the trainer is broadcasting."""

    names: Annotated[list[TensorName], Meta(min_length=1)]
    dtypes: list[str]
    shapes: list[Shape]


class SglangShared(SglangBucket, kw_only=True):
    """Tensors in the trainer's card memory: a pickle of CUDA IPC handles for each rank."""

    serialized_named_tensors: list[bytes]


class SglangBegin(Struct):
    """The start of an update. `partial`, which is Sluice's own, lets it leave tensors out."""

    selector: Selector = "all"
    partial: bool = False


class SglangPushRoutes(PushRoutes):
    """The handlers of SGLang's push routes."""

    def routes(self) -> list[HttpRoute]:
        table = [
            ("/init_weights_update_group", self.init_group, SglangJoin),
            ("/destroy_weights_update_group", self.destroy_group, SglangGroup),
            ("/begin_weight_update", self.begin, SglangBegin),
            ("/update_weights_from_distributed", self.receive_broadcast, SglangBroadcast),
            ("/update_weights_from_tensor", self.receive_shared, SglangShared),
            ("/end_weight_update", self.end, None),
        ]
        return [HttpRoute("POST", path, _with_outcome(work), body) for path, work, body in table]

    async def init_group(self, request: Request) -> str:
        """Join a trainer's PyTorch process group."""
        body = await read_body(request, SglangJoin)
        if not 0 < (port := int(body.master_port)) < 65536:
            raise ApiError(f"Invalid master_port: {port}.", "master_port")
        host, place = bare_host(body.master_address), (body.rank_offset, body.world_size)
        await self.join(JoinGroup(body.group_name, body.backend, host, port, *place))
        return "Joined the group."

    async def destroy_group(self, request: Request) -> str:
        """Leave a trainer's group."""
        body = await read_body(request, SglangGroup)
        await self.operator.pushes.send(LeaveGroup(body.group_name))
        return "Left the group."

    async def begin(self, request: Request) -> str:
        """Start an update that /end_weight_update commits."""
        await self.operator.pushes.open((await read_body(request, SglangBegin)).partial)
        return "The update has begun."

    async def receive_broadcast(self, request: Request) -> str:
        """Receive a bucket. With no /begin_weight_update, the one that completes them commits."""
        body = await read_body(request, SglangBroadcast)
        tensors = await self.sent_tensors(body.group_name, body.names, body.dtypes, body.shapes)
        order = ReceiveBucket(body.group_name, tensors, "flat" if body.load_format else "each")
        return await self._receive(order, body)

    async def receive_shared(self, request: Request) -> str:
        """Copy a bucket from the trainer's card memory. It commits as a broadcast one does."""
        self.operator.pushes.require_allowed()
        body = await read_body(request, SglangShared)
        pickles, ranks = body.serialized_named_tensors, await self.operator.pushes.world_size()
        if len(pickles) != ranks:
            problem = f"There are {len(pickles)} serialized_named_tensors for {ranks} ranks."
            raise ApiError(problem, "serialized_named_tensors")
        return await self._receive(CopyShared(pickles), body)

    async def end(self, request: Request) -> str:
        """Commit the update that /begin_weight_update started."""
        await self.operator.pushes.commit()
        return "The weights are updated."

    async def _receive(self, order: ReceiveBucket | CopyShared, body: SglangBucket) -> str:
        pushes = self.operator.pushes
        await pushes.receive_bucket(order, body.weight_version, body.abort_all_requests)
        return "Received the bucket."


def _with_outcome(work: Callable[[Request], Awaitable[str]]) -> Handler:
    """Reply as SGLang does, with {success, message} whether or not the work succeeds."""

    @functools.wraps(work, assigned=("__name__", "__doc__"))
    async def handle(request: Request) -> Response:
        try:
            return json_reply({"success": True, "message": await work(request)})
        except ApiError as error:
            return json_reply({"success": False, "message": str(error)}, error.status)

    return handle
