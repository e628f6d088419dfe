"""An ended request is freed at once. In a cycle it would wait, by thousands, for a collection."""

import json
import signal

import pytest

from tests.services.gateway import stand_in
from tests.support import wait_for

# On SIGUSR1, the gateway lists the types of what only a collection could free.
LIST_GARBAGE = """
import gc, json, os, signal

def list_garbage(*_):
    gc.collect()
    with open({file!r} + ".part", "w") as file:
        json.dump([str(type(thing)) for thing in gc.garbage], file)
    os.rename(file.name, {file!r})
    gc.garbage.clear()
    gc.set_debug(0)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)

signal.signal(signal.SIGUSR1, list_garbage)
"""
REQUESTS = {
    "whole": (200, lambda gateway: gateway.complete(logprobs=2, n=2)),
    "streamed": (200, lambda gateway: gateway.complete(stream=True)),
    "chat": (200, lambda gateway: gateway.chat(stream=True, stop=["never"])),
    "refused": (400, lambda gateway: gateway.complete(temperature=-1)),
    "read": (200, lambda gateway: gateway.http.get("/v1/models")),
}


@pytest.fixture(scope="module")
def watched(smollm2_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("garbage") / "types.json"

    def take_garbage():
        file.unlink(missing_ok=True)
        gateway.process.send_signal(signal.SIGUSR1)
        wait_for(file.exists, "the list of garbage")
        return json.loads(file.read_text())

    with pytest.MonkeyPatch.context() as patch:
        main = LIST_GARBAGE.format(file=str(file)) + stand_in.GATEWAY_MAIN
        patch.setattr(stand_in, "GATEWAY_MAIN", main)
        with stand_in.running_mesh(smollm2_folder) as (gateway, scheduler):
            scheduler.will_say([100, 101, 102])
            yield gateway, take_garbage


@pytest.mark.parametrize("kind", REQUESTS)
def test_an_ended_request_leaves_no_cycle(watched, kind):
    (gateway, take_garbage), (status, send) = watched, REQUESTS[kind]
    take_garbage()
    for _ in range(10):
        assert send(gateway).status_code == status
    ours = ("sluice.", "starlette.", "uvicorn.")
    assert {name for name in take_garbage() if any(part in name for part in ours)} == set()
