"""What a gateway records of Redis's outages."""

import redis

from sluice.services.gateway.record.sightings import Sightings
from sluice.shared.bus.sockets import OUTAGES


def test_an_outage_names_each_of_its_causes_once():
    events = []
    sightings = Sightings(events.append, lambda: "")
    for cause in (OUTAGES["READONLY"], "Connection closed", OUTAGES["OOM"]) * 2:
        sightings.see_redis(redis.ConnectionError(cause))
        sightings.see_redis(None)  # too briefly for the outage to be over
    messages = [event.message for event in events]
    assert messages == ["Redis is read-only.", "Redis is full (maxmemory)."]
