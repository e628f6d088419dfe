"""Pushes to a worker in this process, with lists of arrays in place of a wire."""

import uuid
from itertools import pairwise

import numpy as np

from sluice.kernels.runtime.device import CpuDevice
from sluice.shared.errors import SluiceError
from sluice.shared.protocol.control import PUSH, Weights
from sluice.shared.protocol.messages import StageWeights
from sluice.shared.protocol.push_calls import PushCall


class Pusher:
    """Does what a gateway and a receiver do. `seconds` is --weight-push-timeout."""

    def __init__(self, session, keeper, seconds=600):
        self.session, self.keeper, self.seconds = session, keeper, seconds
        self.drained = 0

    @classmethod
    def to(cls, lifecycle):
        return cls(lifecycle.pushes, lifecycle.keeper)

    def call(self, action, tensors=(), **fields):
        def receive(sink):
            for count, (name, values) in enumerate(dict(tensors).items()):
                buffer = np.array(values, order="C")
                if count % 2:
                    sink.put(name, buffer)
                else:
                    sink.put_from(name, buffer.dtype, buffer.shape, buffer.ctypes.data, CpuDevice())
                buffer.reshape(-1).view(np.uint8)[:] = 0xFF  # a receiver uses its buffer again
                self.drained += 1

        call = PushCall(uuid.uuid4().hex, action, self.seconds, **fields)
        return self.session.handle(call, receive)

    def seal(self, progress):
        """Return the weights that an operation would commit."""
        assert progress.has_ended
        source = PUSH + progress.push
        prepared = self.keeper.stage(StageWeights(uuid.uuid4().hex, source)).result(60).prepared
        if prepared.error:
            raise SluiceError(prepared.error)
        return Weights(prepared.digest, "pushed", source)

    def push(self, *buckets, partial=False):
        self.call("open", partial=partial)
        for bucket in buckets:
            self.call("receive", bucket)
        return self.seal(self.call("end"))


def in_buckets(tensors, dice):
    """Shuffle tensors, and cut them into buckets at random."""
    items = dice.sample(sorted(tensors.items()), len(tensors))
    cuts = [0, *sorted(dice.sample(range(1, len(items)), dice.randint(1, 5))), len(items)]
    return [dict(items[start:end]) for start, end in pairwise(cuts)]
