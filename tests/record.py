"""Reading a server's record through a client that has the admin key."""

import pytest

from tests.support import wait_for


def read(client, route, **parameters):
    return client.http.get(f"/admin/{route}", params=parameters).raise_for_status().json()["data"]


def ended_request(client, id):
    (request,) = wait_for(lambda: read(client, "requests", id=id, running=False), "its end")
    assert_adds_up(request)
    return request


def assert_adds_up(request):
    assert sum(request["parts"].values()) == pytest.approx(request["seconds"], abs=1e-4)
    ends = [stretch["start"] + stretch["seconds"] for stretch in request["timeline"]]
    starts = [stretch["start"] for stretch in request["timeline"]]
    assert [0, *ends] == pytest.approx([*starts, request["seconds"]], abs=1e-4)
    assert min(stretch["seconds"] for stretch in request["timeline"]) >= 0


def states(request):
    """The states of its timeline, less the gaps between attempts, which only load makes notable."""
    return [one["state"] for one in request["timeline"] if one["state"] != "no_replica"]


def events_of(client, pid):
    """What the record says of a process, oldest first."""
    return [event for event in read(client, "events", limit=1000)[::-1] if event["pid"] == pid]
