"""The worker's attachments: each Load goes to the loader of its kind, beside the step loop."""

from concurrent.futures import Future
from typing import Any, Protocol

from sluice.shared.protocol.attachments import AttachmentKind, Content, Load, Loaded


class AttachmentLoader(Protocol):
    """Holds the attachments of one kind by their ids. Its methods are called on the step loop."""

    def load(self, order: Load, data: bytes) -> Future[Any]:
        """Start loading. A failure ends the requests that wait for it, and a float result is the
        CPU time that it took."""

    def unload(self, id: int) -> None:
        """Drop an attachment, which may still be loading."""


class Attachments:
    """Passes the scheduler's orders to the loaders, and joins each Content with its Load."""

    def __init__(self, loaders: dict[AttachmentKind, AttachmentLoader]) -> None:
        self.loaders = loaders
        self._kinds: dict[int, AttachmentKind] = {}  # of those that a loader has
        self._awaiting: dict[int, Load] = {}  # their content

    def load(self, order: Load) -> Future[Loaded] | None:
        if order.awaits_content:
            self._awaiting[order.id] = order
            return None
        return self._start(order, b"")

    def supply(self, content: Content) -> Future[Loaded] | None:
        order = self._awaiting.get(content.id)
        if order is None or order.incarnation != content.incarnation:
            return None
        return self._start(self._awaiting.pop(content.id), content.data)

    def unload(self, id: int) -> None:
        self._awaiting.pop(id, None)
        if kind := self._kinds.pop(id, None):
            self.loaders[kind].unload(id)

    def clear(self) -> None:
        for id in [*self._kinds, *self._awaiting]:
            self.unload(id)

    def _start(self, order: Load, data: bytes) -> Future[Loaded]:
        self._kinds[order.id] = order.kind
        return answer(order.incarnation, order.id, self.loaders[order.kind].load(order, data))


def answer(incarnation: str, id: int, work: Future[Any]) -> Future[Loaded]:
    """Return a future of the reply to the scheduler. Work that is cancelled gets none."""
    reply: Future[Loaded] = Future()

    def report(done: Future[Any]) -> None:
        if done.cancelled():
            return
        if error := done.exception():
            reply.set_result(Loaded(incarnation, id, str(error)))
        else:
            seconds = result if isinstance(result := done.result(), float) else 0.0
            reply.set_result(Loaded(incarnation, id, None, seconds))

    work.add_done_callback(report)
    return reply
