"""What gateways make of real processes that join the roster, and end in each way."""

import asyncio
import subprocess
import sys

from sluice.services.gateway.record import roll_call
from sluice.services.gateway.record.roll_call import RollCall
from sluice.shared.bus.connection import connect_async

SERVICE = """
import sys
from sluice.shared.bus.connection import connect
from sluice.shared.errors import SluiceError
from sluice.shared.telemetry.roster import on_roster
with on_roster(connect(sys.argv[1]), "worker", sys.argv[2]):
    print(flush=True)
    exec(input())
"""
ENDS = {
    "left": "pass",
    "refused": "raise SluiceError('It has no weights.')",
    "crashed": "raise KeyError('a prompt')",
    "terminated": "import os; os.kill(os.getpid(), 15); input()",
    "killed": "import os; os.kill(os.getpid(), 9)",
}


def test_each_end_is_told_with_what_is_known_of_it(redis_url, monkeypatch):
    monkeypatch.setattr(roll_call, "SILENT_SECONDS", 0)
    told = []

    def start(replica):
        command = [sys.executable, "-c", SERVICE, redis_url, replica]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    async def watch():
        client = connect_async(redis_url)
        gateway = RollCall(client, told.append)
        processes = {replica: start(replica) for replica in ENDS}
        await gateway.call()
        assert [event.kind for event in told] == ["start"] * 5
        gateway.doubt()  # as after an outage, when only last words count
        for replica, process in processes.items():
            process.communicate(ENDS[replica].encode())
        while len(told) < 9:
            await gateway.call()
        assert "killed" not in [event.replica for event in told[5:]]
        monkeypatch.setattr(roll_call, "RETURN_SECONDS", 0)
        gateway.doubt()
        while len(told) < 10:
            await gateway.call()
        with start("killed") as successor:
            await gateway.call()
            await RollCall(client, others.append).call()
            successor.kill()
        await client.aclose()

    others = []
    asyncio.run(watch())
    ends = {event.replica: (event.kind, event.message.partition(") ")[2]) for event in told[5:10]}
    assert ends == {
        "left": ("stop", "stopped in order."),
        "terminated": ("stop", "stopped in order."),
        "refused": ("death", "failed. It has no weights."),
        "crashed": ("death", "failed. It raised KeyError; its log has more."),
        "killed": ("death", roll_call.NO_CAUSE),
    }
    assert [(event.kind, event.replica) for event in told[10:]] == [("restart", "killed")]
    assert {(e.id, e.kind) for e in others} == {(e.id, e.kind) for e in told}  # a later gateway's
