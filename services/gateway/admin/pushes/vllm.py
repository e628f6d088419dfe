"""vLLM's push routes, which TRL calls, and those that prime-rl and SkyRL add to them."""

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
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
from sluice.services.gateway.admin.routes import WeightSource, WeightVersion
from sluice.services.gateway.control import changes
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.routes import HttpRoute, json_reply
from sluice.shared.protocol.pushes import (
    JoinGroup,
    LeaveGroup,
    Packing,
    ReceiveBucket,
    ReceiveStream,
)

GROUP = "vLLM's"  # its calls name none, so there is one at a time
SPLIT_SINCE = (0, 35)
BufferBytes = Annotated[int, Meta(ge=16)]


class VllmGroupInfo(Struct):
    """Where a trainer's group meets, this server's place in it, and how tensors will be sent."""

    master_address: Host
    master_port: Port
    rank_offset: RankCount
    world_size: RankCount
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = 1 << 30


class VllmJoin(Struct):
    """The body of /init_weight_transfer_engine."""

    init_info: VllmGroupInfo


class VllmBucket(Struct):
    """The tensors that the trainer is broadcasting. No names means the same as last time."""

    names: list[TensorName] | None = None
    dtype_names: list[str] | None = None
    shapes: list[Shape] | None = None
    src: RankCount = 0
    packed: bool | None = None  # these two are here before vLLM 0.28
    packed_buffer_size_bytes: BufferBytes | None = None


class VllmUpdate(Struct):
    """The body of /update_weights: vLLM's broadcast, or prime-rl's folder."""

    update_info: VllmBucket | None = None
    weight_dir: WeightSource | None = None


class VllmFinish(Struct):
    """The version of the weights that were sent."""

    weight_version: WeightVersion | None = None
    baseline: None = None  # vLLM's checksums are of its own fused tensors


class PrimeJoin(Struct):
    """Where prime-rl's group meets. Its ranks do not count the trainer."""

    host: Host
    port: Port
    rank_offset: RankCount
    inference_world_size: RankCount
    quantize_in_weight_transfer: bool = False


class SkyrlArguments(Struct):
    """The arguments of SkyRL's methods."""

    update_info: VllmBucket | None = None
    is_checkpoint_format: bool = True


class SkyrlCall(Struct):
    """One of the methods that SkyRL adds to vLLM's workers."""

    method: str
    kwargs: SkyrlArguments = field(default_factory=SkyrlArguments)


class JoinedGroup(Struct):
    """What later calls need to know of the group, whichever gateway takes them."""

    sender: Literal["vllm", "prime-rl"] = "vllm"
    packed: bool = False
    buffer_bytes: int = 1 << 30


class VllmPushRoutes(PushRoutes):
    """The handlers of vLLM's push routes."""

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("GET", "/get_world_size", self.get_world_size),
            HttpRoute("POST", "/init_weight_transfer_engine", self.init_engine, VllmJoin),
            HttpRoute("POST", "/shutdown_weight_transfer_engine", self.shut_down_engine),
            HttpRoute("POST", "/start_weight_update", self.start),
            HttpRoute("POST", "/update_weights", self.update_weights, VllmUpdate),
            HttpRoute("POST", "/finish_weight_update", self.end, VllmFinish),
            HttpRoute("POST", "/init_broadcaster", self.init_broadcaster, PrimeJoin),
            HttpRoute("POST", "/collective_rpc", self.collective_rpc, SkyrlCall),
        ]

    async def get_world_size(self, request: Request) -> Response:
        """The number of ranks that will join a trainer's group, over all replicas."""
        return json_reply({"world_size": await self.operator.pushes.world_size()})

    async def init_engine(self, request: Request) -> Response:
        """Join a trainer's NCCL group."""
        info = (await read_body(request, VllmJoin)).init_info
        group = JoinedGroup("vllm", info.packed, info.packed_buffer_size_bytes)
        address = (info.master_address, info.master_port)
        await self._join(group, *address, info.rank_offset, info.world_size)
        return json_reply({"message": "Weight transfer initialized"})

    async def shut_down_engine(self, request: Request) -> Response:
        """Leave the trainer's NCCL group."""
        await self.operator.pushes.send(LeaveGroup(GROUP))
        await self.operator.pushes.remember(GROUP, None)
        return json_reply({"message": "Weight transfer shut down"})

    async def start(self, request: Request) -> Response:
        """Start an update, in place of any that was left unfinished."""
        await self.operator.pushes.open()
        return json_reply({"message": "Weight update started"})

    async def update_weights(self, request: Request) -> Response:
        """Receive vLLM's broadcast, or update from prime-rl's stream or folder."""
        body = await read_body(request, VllmUpdate)
        if body.update_info:
            await self._receive(body.update_info)
            return json_reply({"message": "Weights updated"})
        # prime-rl names a folder in both modes. An earlier run may have left its group behind.
        is_prime = (await self._group()).sender == "prime-rl"
        if is_prime and not await asyncio.to_thread(_has_safetensors, body.weight_dir):
            await self.operator.pushes.receive_whole(ReceiveStream(GROUP))
        elif body.weight_dir:
            source = self.source(body.weight_dir, "weight_dir")
            await self.finish(changes.update_weights(source, None))
        else:
            raise ApiError("Give update_info or weight_dir.", "weight_dir")
        return json_reply({"status": "ok"})

    async def end(self, request: Request) -> Response:
        """Commit the update."""
        await self.operator.pushes.commit((await read_body(request, VllmFinish)).weight_version)
        return json_reply({"message": "Weight update finished"})

    async def init_broadcaster(self, request: Request) -> Response:
        """Join prime-rl's NCCL group."""
        body = await read_body(request, PrimeJoin)
        if body.quantize_in_weight_transfer:
            problem = "Tensors in the layout of vLLM's kernels cannot be served. Turn this off."
            raise ApiError(problem, "quantize_in_weight_transfer")
        place = (body.rank_offset + 1, body.inference_world_size + 1)
        await self._join(JoinedGroup("prime-rl"), body.host, body.port, *place)
        return json_reply({"status": "ok"})

    async def collective_rpc(self, request: Request) -> Response:
        """SkyRL's three steps of an update over NCCL. No other method is run."""
        call, pushes = await read_body(request, SkyrlCall), self.operator.pushes
        if not call.kwargs.is_checkpoint_format:
            problem = "Tensors in the layout of vLLM's kernels cannot be served."
            raise ApiError(problem, "is_checkpoint_format")
        match call.method:
            case "skyrl_start_weight_update":
                await pushes.open()
            case "update_weights_nccl":
                await self._receive(call.kwargs.update_info or VllmBucket())
            case "skyrl_finish_weight_update":
                await pushes.commit()
            case _:
                raise ApiError(
                    f"There is no method {call.method[:64]!r}. Sluice has "
                    "skyrl_start_weight_update, update_weights_nccl and "
                    "skyrl_finish_weight_update.",
                    "method",
                )
        return json_reply({"results": [None] * await pushes.world_size()})

    async def _join(self, group: JoinedGroup, host: str, port: int, first: int, size: int) -> None:
        await self.join(JoinGroup(GROUP, "raw_nccl", bare_host(host), port, first, size))
        await self.operator.pushes.remember(GROUP, group)

    async def _group(self) -> JoinedGroup:
        return await self.operator.pushes.recall(GROUP, JoinedGroup) or JoinedGroup()

    async def _receive(self, bucket: VllmBucket) -> None:
        lists = (bucket.names or (), bucket.dtype_names or (), bucket.shapes or ())
        tensors = await self.sent_tensors(GROUP, *lists)
        group = await self._group()
        packing = packing_of(bucket, group, self.settings.trainer_vllm_version)
        buffer_bytes = bucket.packed_buffer_size_bytes or group.buffer_bytes
        order = ReceiveBucket(GROUP, tensors or None, packing, buffer_bytes, bucket.src)
        await self.operator.pushes.receive(order)


def packing_of(bucket: VllmBucket, group: JoinedGroup, trainer_version: str | None) -> Packing:
    """Tell the layout from where `packed` was given, or else from the trainer's vLLM version."""
    if bucket.packed is not None:
        return "whole" if bucket.packed else "each"
    if not group.packed:
        return "each"
    if not trainer_version:
        return "unknown"
    return "split" if tuple(map(int, trainer_version.split(".")[:2])) >= SPLIT_SINCE else "whole"


def _has_safetensors(folder: str | None) -> bool:
    with contextlib.suppress(OSError):
        return bool(folder and any(Path(folder).glob("*.safetensors")))
    return False
