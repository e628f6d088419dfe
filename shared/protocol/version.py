"""The version of all that crosses Redis. Services work only with those of the same version.

A reader drops a field that it does not know, so an older scheduler would answer a request without
a part of it. Each heartbeat therefore has a `protocol` field, whose name and type never change.
A heartbeat without one is of version 0.

While a deployment rolls, an admin operation covers the replicas of both versions. So Control,
AbortNamed, Nudge and the parts of a status that shared/bus/heartbeats.py names are common to all
versions. They may gain fields with defaults, and must never lose or change one. The digest of
a checkpoint must stay the same too, as Control names weights by it.
"""

PROTOCOL_VERSION = 1  # tests/shared/protocol/test_version.py holds it to the messages' schema


def version_problem(service: str, version: int, reader: str) -> str:
    return (
        f"Its {service} speaks protocol version {version}, and the {reader} {PROTOCOL_VERSION}. "
        "Outside an upgrade, run the same release of Sluice in every service."
    )
