"""The protocol's version must change whenever the schema of what crosses Redis does."""

import json
from hashlib import sha256

import msgspec
from msgspec import Struct, inspect

from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Output, ToScheduler, ToWorker, WorkerBeat
from sluice.shared.protocol.stages import FromStage, StageStatus, ToStage
from sluice.shared.protocol.status import ReplicaStatus
from sluice.shared.protocol.transfers import Transfer, TransferStatus
from sluice.shared.protocol.version import PROTOCOL_VERSION

HEARTBEATS = [ReplicaStatus, WorkerBeat, TransferStatus, StageStatus]
MESSAGES = [ToScheduler, ToWorker, Output, ToStage, FromStage, Transfer, Control, *HEARTBEATS]
SCHEMAS = {1: "fe7ba0ab77aa27ec"}  # the digest of each version's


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
        "in CHANGELOG.md that all services must be upgraded together. If no release has version "
        f"{PROTOCOL_VERSION} yet, only replace its digest."
    )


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
