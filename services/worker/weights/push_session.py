"""A worker's side of a weight push: which push is open, and what each call does to it.

    none ──open, or a bucket──▶ open ──end, or the last bucket──▶ ended ──an operation──▶ committed
      ▲                          │
      └── an error, a silence, ──┘
          or another update

SGLang's trainers mark neither the first bucket nor the last. So that two rounds never mix, a bucket
that repeats a name or has another version begins the push afresh.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import RLock, Thread

import numpy as np

from sluice.kernels.runtime.device import Device
from sluice.services.worker.weights.keeper import EndedPush, WeightKeeper
from sluice.services.worker.weights.parameters import Parameters
from sluice.services.worker.weights.pushed import PushedTensors, TensorSink
from sluice.services.worker.weights.raw import RawTensor
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import PUSH
from sluice.shared.protocol.push_calls import PushCall, PushProgress
from sluice.shared.protocol.pushes import JoinGroup

CALLS_KEPT = 64  # of a push, by which a "fail" finds it


class NoPushError(SluiceError):
    """A call needs an open push, and there is none."""


@dataclass
class OpenPush:
    """One push, from its first call until it ends or fails."""

    id: str
    tensors: PushedTensors
    is_marked: bool  # the trainer began it, and will end it
    partial: bool = False
    version: str | None = None
    abort: bool = False
    earlier: set[str] = field(default_factory=set)  # the names in a round that has failed
    calls: deque[str] = field(default_factory=lambda: deque(maxlen=CALLS_KEPT))
    running: int = 0  # calls
    due: float = float("inf")  # its next call
    failure: str | None = None


class Bucket:
    """The TensorSink of one call. It keeps its first error, and with no push it drops all."""

    def __init__(self, push: OpenPush | None = None, lock: "RLock | None" = None) -> None:
        self.error: Exception | None = None
        self.names: set[str] = set()
        self.began_afresh = False
        self._push, self._lock = push, lock or RLock()

    def put(self, name: str, values: np.ndarray) -> None:
        self._take(name, RawTensor.of(values))

    def put_from(
        self, name: str, dtype: np.dtype, shape: tuple[int, ...], address: int, device: Device
    ) -> None:
        self._take(name, RawTensor.at(dtype, shape, address, device))

    def begin_afresh(self, push: OpenPush) -> None:
        """Drop what earlier calls have brought."""
        push.tensors.forget(push.tensors.came - self.names)
        push.earlier, self.began_afresh = set(), True

    def _take(self, name: str, tensor: RawTensor) -> None:
        with self._lock:
            if (push := self._push) is None:
                return
            try:
                if not (push.failure or self.error):
                    return self._put_parts(push, name, tensor)
            except Exception as error:
                self.error = error
            # Or the next round's would complete the rest of this one, if the trainer goes on.
            push.earlier |= push.tensors.first_served_name(name)

    def _put_parts(self, push: OpenPush, name: str, tensor: RawTensor) -> None:
        for own, part in push.tensors.served_parts(name, tensor).items():
            is_repeated = own in push.tensors.came or own in push.earlier
            if is_repeated and not push.is_marked and own not in self.names:
                self.begin_afresh(push)
            self.names.add(own)
            push.tensors.put(own, part)


class PushSession:
    """Follows the calls of pushes on rank 0. Each may come on a thread of its own."""

    def __init__(self, keeper: WeightKeeper, meta_params: Parameters, mtp_layers: range) -> None:
        self._keeper = keeper
        self._params = meta_params
        self._mtp_layers = mtp_layers
        self._lock = RLock()
        self._push: OpenPush | None = None  # it stays after a failure, to say why
        self._ended: OpenPush | None = None
        self._round: set[str] = set()  # the names in the last push that ended by itself

    def handle(self, call: PushCall, receive: Callable[[TensorSink], None]) -> PushProgress:
        """Do what a call asks. `receive` carries out its order, and fills the sink that it gets."""
        if call.action in ("receive", "bucket"):
            return self._receive(call, receive)
        with self._lock:
            if call.action == "open":
                return self._open(call)
            if call.action in ("end", "settle"):
                return self._end_by_call(call)
            if call.failed:
                self._fail_call(*call.failed)
                return PushProgress()
            self._replace(None, "The trainer has changed its group.")
        if isinstance(call.order, JoinGroup):  # which takes seconds, as the pinning does
            Thread(target=self._keeper.expect_push, daemon=True).start()
        receive(Bucket())
        return PushProgress()

    def _open(self, call: PushCall) -> PushProgress:
        push = self._new(call, is_marked=True)
        self._replace(push, "Another push has begun.")
        with self._failing(push):
            _ = push.tensors.sink
        push.due = time.monotonic() + call.seconds
        return PushProgress(push.id)

    def _receive(self, call: PushCall, receive: Callable[[TensorSink], None]) -> PushProgress:
        with self._lock:
            silence = self._fail_if_silent(call)
            push = self._push_for(call)
            bucket = Bucket(push, self._lock)
            if push and not push.failure:
                self._join(push, call, bucket)
        if push is None or push.failure:
            with contextlib.suppress(SluiceError):
                receive(bucket)  # the trainer is waiting in its broadcast
            raise self._no_push(push)
        with self._failing(push):
            try:
                receive(bucket)
            finally:
                with self._lock:
                    push.running, push.due = push.running - 1, time.monotonic() + call.seconds
            with self._lock:
                if bucket.error:
                    raise bucket.error
                if problem := push.failure or (not bucket.began_afresh and silence):
                    raise SluiceError(problem)
                push.tensors.check()
                return PushProgress(push.id) if push.is_marked else self._end_if_whole(push)

    def _push_for(self, call: PushCall) -> OpenPush | None:
        last = self._push
        if call.action == "bucket" and (last is None or (last.failure and not last.is_marked)):
            self._push = self._new(call, is_marked=False)
            self._push.earlier = last.earlier | last.tensors.came if last else set()
        return self._push

    def _join(self, push: OpenPush, call: PushCall, bucket: Bucket) -> None:
        versions = {push.version, call.version} - {None}
        if len(versions) > 1 and not push.is_marked:
            with self._failing(push):
                bucket.begin_afresh(push)
        push.version, push.abort = call.version or push.version, call.abort or push.abort
        push.calls.append(call.id)
        push.running += 1

    def _end_if_whole(self, push: OpenPush) -> PushProgress:
        tensors, last = push.tensors, self._keeper.ended_push
        if not tensors.came and not push.earlier:  # an audio tower, say, after the last parameter
            self._push = None
            return PushProgress()
        # Buffers, a tied head or a vision tower may follow the bucket that made their round whole.
        follows = self._round and last and last.digest == self._keeper.digest
        is_late = all(map(tensors.is_optional, tensors.came)) and not tensors.came & self._round
        if follows and is_late and tensors.came:
            push.partial = True
        if tensors.problem(push.partial):
            return PushProgress(push.id)
        self._round = tensors.came | (self._round if push.partial else set())
        return self._end(push)

    def _end_by_call(self, call: PushCall) -> PushProgress:
        silence = self._fail_if_silent(call)
        push, self._push, self._round = self._push, None, set()
        if push is None or push.failure:
            if call.action == "end" or silence:
                raise self._no_push(push)
            return PushProgress()
        push.calls.append(call.id)
        with self._failing(push):
            if push.running:
                raise SluiceError("The push was ended while its tensors were still coming.")
            if problem := push.tensors.problem(push.partial):
                raise SluiceError(problem)
        return self._end(push)

    def _end(self, push: OpenPush) -> PushProgress:
        self._push, self._ended = None, push
        self._keeper.ended_push = EndedPush(PUSH + push.id, push.tensors, push.partial)
        return PushProgress(push.id, True, push.version, push.abort)

    def _new(self, call: PushCall, is_marked: bool) -> OpenPush:
        tensors = PushedTensors(self._params, self._mtp_layers, self._keeper.open_for_push)
        push = OpenPush(call.id, tensors, is_marked, call.partial)
        push.calls.append(call.id)
        return push

    def _replace(self, push: OpenPush | None, reason: str) -> None:
        if self._push:
            self._fail(self._push, reason)
        self._push, self._round = push, set()

    def _fail_if_silent(self, call: PushCall) -> str | None:
        push = self._push
        if push is None or push.failure or push.running or time.monotonic() <= push.due:
            return None
        self._fail(push, f"No call came for --weight-push-timeout, {call.seconds:g} s.")
        return push.failure

    def _fail_call(self, call: str, reason: str) -> None:
        for push in (self._push, self._ended):
            if push and call in push.calls:
                self._fail(push, reason)

    def _fail(self, push: OpenPush, reason: str) -> None:
        with self._lock:
            push.failure = push.failure or reason
            push.tensors.close(reason)

    @contextlib.contextmanager
    def _failing(self, push: OpenPush) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(push, str(error))
            raise

    def _no_push(self, last: OpenPush | None) -> NoPushError:
        why = f"The last was called off: {last.failure}" if last else "Begin one first."
        return NoPushError(f"No push is open. {why}")
