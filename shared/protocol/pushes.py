"""What a gateway orders every rank to do while a trainer pushes weights."""

import math
from typing import Literal

from msgspec import Struct

# How a bucket's tensors are cut into broadcasts. The last three are vLLM's `packed`: `whole` up to
# 0.34, `split` from 0.35 on, and `unknown` when nothing says which of the two the trainer has.
Packing = Literal["each", "flat", "whole", "split", "unknown"]
Transport = Literal["gloo", "nccl", "raw_nccl"]  # two of PyTorch's back ends, and NCCL by itself

# By PyTorch's names. A tensor of a type that is not served must still be taken off the wire.
ITEM_BYTES = {
    **dict.fromkeys(["float64", "int64"], 8),
    **dict.fromkeys(["float32", "int32"], 4),
    **dict.fromkeys(["float16", "bfloat16", "int16"], 2),
    **dict.fromkeys(["float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"], 1),
}


class SentTensor(Struct, frozen=True, array_like=True):
    """A tensor as the trainer announces it."""

    name: str
    dtype: str  # one of ITEM_BYTES
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class JoinGroup(Struct, frozen=True, tag=True):
    """Join the group whose TCPStore the trainer hosts, in place of any group of that name."""

    group: str
    transport: Transport
    host: str
    port: int
    rank_offset: int  # the group's number for our first rank
    world_size: int


class LeaveGroup(Struct, frozen=True, tag=True):
    """Leave a group, if this rank is in it."""

    group: str


class ReceiveBucket(Struct, frozen=True, tag=True):
    """Receive the broadcasts of these tensors. None means those of this sender's last bucket."""

    group: str
    tensors: list[SentTensor] | None
    packing: Packing = "each"
    buffer_bytes: int = 0  # of vLLM's packed layouts
    sender: int = 0


class ReceiveStream(Struct, frozen=True, tag=True):
    """Receive prime-rl's broadcasts, which announce their own tensors."""

    group: str


class CopyShared(Struct, frozen=True, tag=True):
    """Copy tensors out of the trainer's card memory."""

    pickles: list[bytes]  # of CUDA IPC handles, one for each rank


PushOrder = JoinGroup | LeaveGroup | ReceiveBucket | ReceiveStream | CopyShared
