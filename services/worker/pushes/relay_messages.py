"""What a rank tells its relay, beyond joining and leaving. Each is answered by a problem, or ""."""

from msgspec import Struct

from sluice.shared.protocol.pushes import JoinGroup, LeaveGroup


class MapBuffer(Struct, tag=True):
    """Map one of the rank's buffers in place of the last with this number. None only unmaps."""

    number: int
    handle: bytes | None = None
    nbytes: int = 0
    is_on_card: bool = False


class FillBuffer(Struct, tag=True):
    """Receive one broadcast into each of these ranges of a buffer."""

    number: int
    group: str
    sender: int
    ranges: list[tuple[int, int]]


RelayOrder = JoinGroup | LeaveGroup | MapBuffer | FillBuffer
