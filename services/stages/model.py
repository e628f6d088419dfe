"""The interface that a pipeline stage's model implements."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from sluice.shared.protocol.prewarm import Payload
from sluice.shared.protocol.stages import Params

Steps = Generator[Future[Any] | None, None, bytes]


@dataclass(slots=True)
class StageRequest:
    """The runner's state for one request, from its first chunk on. It holds no prewarm."""

    id: str
    params: Params
    index: int = 0  # of the chunk in hand
    last: bool = False
    state: dict[str, Any] = field(default_factory=dict)  # the model's; empty after a failover
    tenant: str = ""  # the id of its API key


class StageModel:
    """The base class of a stage's model, which turns chunks of input into chunks of output.

    It is built once, with the stage's `options` as keyword arguments. One thread makes every call.
    A subclass may also define either of the two prewarm hooks, as methods:

    - `on_added(payloads)` is told of new requests that have a payload, by their ids.
    - `prefetch(request_id)` does one phase of the set-up for one of them, while the stage is idle,
      and returns whether another phase remains.
    """

    voices: list[str] | None = None  # the gateway refuses any other. None allows all
    on_added: Callable[[dict[str, Payload]], None]
    prefetch: Callable[[str], bool]

    def forward(self, request: StageRequest, data: bytes) -> bytes:
        """Turn one chunk into one for the next stage. Either may be empty.

        An exception fails this request alone. The client sees the message of a SluiceError.
        """
        raise NotImplementedError

    def forward_in_steps(self, request: StageRequest, data: bytes) -> Steps:
        """Define this in place of `forward` where a chunk can take long, and return its bytes.

        Other requests run at each `yield`. After one of a Future, this waits until that is done.
        """
        yield from ()
        return self.forward(request, data)

    def release(self, request_id: str) -> None:
        """Free a request's state. It has ended, in any way, perhaps before its first chunk."""
