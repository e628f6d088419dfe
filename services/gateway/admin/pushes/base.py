"""What the push routes share: field types, lists of tensors, and joining a trainer's group."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from sluice.services.gateway.admin.routes import PRINTABLE, AdminRoutes
from sluice.services.gateway.http.errors import ApiError
from sluice.shared.protocol.pushes import ITEM_BYTES, JoinGroup, LeaveGroup, SentTensor

Host = Annotated[str, Meta(min_length=1, max_length=255, pattern=PRINTABLE)]
Port = Annotated[int, Meta(ge=1, le=65535)]
RankCount = Annotated[int, Meta(ge=0, le=1 << 20)]
TensorName = Annotated[str, Meta(max_length=1024)]
Shape = Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 40)], ...], Meta(max_length=8)]


class PushRoutes(AdminRoutes):
    """The base of one peer's push routes."""

    async def join(self, order: JoinGroup) -> None:
        """Have every rank join, unless they cannot all fit, which would leave the group waiting."""
        self.operator.pushes.require_allowed()
        first, ranks = order.rank_offset, await self.operator.pushes.world_size()
        if first < 1 or first + ranks > order.world_size:
            raise ApiError(
                f"This server has {ranks} ranks, which do not fit from rank {first} on in a group "
                f"of {order.world_size} whose rank 0 is the trainer. See GET /get_world_size.",
                "rank_offset",
            )
        await self.operator.pushes.send(order)

    async def sent_tensors(
        self, group: str, names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Shape]
    ) -> list[SentTensor]:
        """Join a bucket's three lists.

        If they give no sizes, its broadcasts cannot be taken off the wire, where the next bucket
        would find them. So the ranks then leave the group.
        """
        types = [dtype.removeprefix("torch.") for dtype in dtypes]
        if not len(names) == len(dtypes) == len(shapes):
            problem = f"There are {len(names)} names, {len(types)} dtypes and {len(shapes)} shapes."
        elif unknown := set(types) - ITEM_BYTES.keys():
            problem = f"The update has the unknown dtype {min(unknown)[:64]!r}."
        else:
            return list(map(SentTensor, names, types, shapes))
        await self.operator.pushes.send(LeaveGroup(group))
        raise ApiError(f"{problem} Initialise the group again.")


def bare_host(host: str) -> str:
    """Take an IPv6 address out of the brackets that it has in a URL."""
    return host.removeprefix("[").removesuffix("]")
