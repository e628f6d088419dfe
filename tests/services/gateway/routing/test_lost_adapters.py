"""A request goes round the replicas that may have its adapter, once."""

import asyncio
from unittest.mock import Mock

from msgspec.structs import replace

from sluice.services.gateway.routing.fleet import Fleet
from sluice.services.gateway.routing.router import Router
from sluice.shared.protocol.attachments import Attachment
from sluice.shared.protocol.messages import ChoiceParams, Delta, Output, Submit
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.settings import Settings
from tests.services.gateway.stand_in import CAPACITY


def test_a_request_ends_once_every_replica_that_takes_adapters_has_lacked_its_own():
    fleet, link, sink = Fleet(), Mock(), Mock(tokens=[], ended=False)
    capacities = {name: replace(CAPACITY, max_adapters=2) for name in "ab"} | {"bare": CAPACITY}
    fleet.see([ReplicaStatus(name, "one", True, own) for name, own in capacities.items()])
    router = Router(link, fleet, Mock(open_responses=0), Settings(model="m"), Mock())
    submit = Submit("r", "g", [1], ChoiceParams(9), attachments=(Attachment("adapter", "x"),))

    async def lose_twice():
        with router.running(submit, sink, Mock()):
            for replica in "ab":
                assert not sink.add.called
                sent_to, sent = link.send.call_args.args
                assert sent_to == replica
                lost = Delta(sent.request, 0, [], [], None, 0, "error", code="adapter_lost")
                router.on_output(Output([sent.request], deltas=[lost]))
            sink.add.assert_called_once_with(lost)

    asyncio.run(lose_twice())
