"""The protocol's version must change whenever the schema of what crosses Redis does."""

import json
from hashlib import sha256

import msgspec
from msgspec import Struct, inspect

from sluice.shared.bus.heartbeats import decode_status
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Output, ToScheduler, ToWorker, WorkerBeat
from sluice.shared.protocol.push_calls import PushCall, PushReport
from sluice.shared.protocol.stages import FromStage, StageStatus, ToStage
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Transfer, TransferStatus
from sluice.shared.protocol.version import PROTOCOL_VERSION

HEARTBEATS = [ReplicaStatus, WorkerBeat, TransferStatus, StageStatus]
MESSAGES = [ToScheduler, ToWorker, Output, ToStage, FromStage, Transfer, Control, *HEARTBEATS]
MESSAGES += [PushCall, PushReport]
SCHEMAS = {1: "b91a1f140fc56e22"}  # the digest of each version's


def wire_form(kind):
    """Fields, types, defaults and tags, with no class's or module's name."""
    if isinstance(kind, tuple):
        return [wire_form(one) for one in kind]
    if isinstance(kind, inspect.UnionType):
        return sorted(map(wire_form, kind.types), key=json.dumps)
    if isinstance(kind, inspect.StructType):
        fields = [[f.encode_name, wire_form(f.type), default_of(f)] for f in kind.fields]
        return [kind.tag, kind.array_like, fields if kind.array_like else sorted(fields)]
    if isinstance(kind, inspect.Type):
        parts = [wire_form(part) for part in msgspec.structs.astuple(kind) if part is not None]
        return [type(kind).__name__, *parts]
    return kind


def default_of(field):
    if field.required or field.name == "protocol":
        return None
    default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return msgspec.msgpack.encode(default).hex()


def digest_of(*types):
    return sha256(json.dumps(wire_form(inspect.multi_type_info(types))).encode()).hexdigest()[:16]


def test_the_version_changes_with_the_schema():
    digest = digest_of(*MESSAGES)
    assert SCHEMAS.get(PROTOCOL_VERSION) == digest, (
        "What crosses Redis has changed, so older services would misread it. Raise "
        f"PROTOCOL_VERSION by one, add that version to SCHEMAS with the digest {digest!r}, and say "
        "in CHANGELOG.md that new replicas start before new gateways. If no release has version "
        f"{PROTOCOL_VERSION} yet, only replace its digest."
    )


def test_what_every_version_shares_is_still_read_as_version_1_wrote_it():
    weights = {"digest": "d", "version": "v", "source": "s"}
    preparing = {"operation": "o", "shut_gate": True, "drain": True, "stage": "s", "asleep": ()}
    control = {"database": "d", "revision": 9, "epoch": 8, "generation": 7, "recomputed": 6}
    control |= {"cleared": {"host": 5}, "aborted": 4, "drained": 3, "sleep_level": 2, "origin": "o"}
    control |= {"transfers_paused": True, "paused": True, "asleep": ("weights", "kv_cache")}
    control |= {"weights": weights, "preparing": preparing}
    prepared = {"operation": "o", "digest": "d", "error": "e"}
    status = {"protocol": 1, "replica": "r", "presence": "p", "problem": "p"}
    status["control"] = {"follows": 2, "revision": 1, "prepared": prepared, "paused": True}

    def holds(now, then):
        if isinstance(then, dict):
            return all(name in now and holds(now[name], value) for name, value in then.items())
        return now == then

    assert holds(msgspec.to_builtins(msgspec.convert(control, Control)), control)
    read = decode_status(msgspec.msgpack.encode(status | {"protocol": -1}))
    assert holds(msgspec.to_builtins(read), status | {"protocol": -1})
    for order in (["AbortNamed", "call", ["name"]], ["Nudge"]):
        assert list(msgspec.to_builtins(msgspec.convert(order, ToScheduler)))[: len(order)] == order


def test_every_heartbeat_states_the_version():
    for kind in HEARTBEATS:
        defaults = {field.encode_name: field.default for field in msgspec.structs.fields(kind)}
        assert defaults["protocol"] == PROTOCOL_VERSION


def test_the_digest_follows_the_wire_and_not_the_names_of_classes():
    def digest(name, *fields, **options):
        inner = msgspec.defstruct(name, fields, module=name, array_like=True, **options)
        return digest_of(msgspec.defstruct("Outer", [("inner", list[inner])], bases=(Struct,)))

    a, b = ("a", int), ("b", int)
    assert digest("One", a, b) == digest("Two", a, b)
    others = [
        digest("One", a, b),
        digest("One", b, a),
        digest("One", a, b, ("c", int, 0)),
        digest("One", a, b, ("c", int, 1)),
        digest("One", a, ("b", int | None)),
        digest("One", a, b, tag=True),
        digest("Two", a, b, tag=True),
    ]
    assert len(set(others)) == len(others)
