"""Routing by prefix affinity and load, and which replicas are fit."""

import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from sluice.services.cli.clients.workloads import GROUP_SIZE, choose_workloads
from sluice.services.gateway.routing.attempts import RoutedRequest
from sluice.services.gateway.routing.fleet import LEAD_REQUESTS, Fleet
from sluice.services.gateway.routing.placement import place
from sluice.shared.protocol.attachments import Attachment
from sluice.shared.protocol.control import Control
from sluice.shared.protocol.messages import Capacity, ChoiceParams, Submit
from sluice.shared.protocol.status import ReplicaStatus, TransferSetup

ROLLOUT = [body["prompt"] for body in choose_workloads(["rollout"], 1)[0].bodies(0)]


def status(name, rows=256, **fields):
    return ReplicaStatus(str(name), "one", True, Capacity(8192, rows, 512, 16, 1024), **fields)


def fleet_of(count=4, gateways=1, rows=256):
    fleet = Fleet()
    fleet.gateways = gateways
    fleet.see([status(name, rows) for name in range(count)])
    return fleet


def send(fleet, prompt, salt="", attachments=()):
    submit = Submit("r", "g", prompt, ChoiceParams(1), salt, attachments=attachments)
    replica = fleet.pick(fleet.serving, submit).replica
    fleet.mine[replica] += 1
    return replica


def serving(fleet):
    return [status.replica for status in fleet.serving]


@pytest.mark.parametrize("gateways", [1, 4])
@pytest.mark.parametrize("shuffled", [False, True])
def test_rollout_groups_land_together_and_evenly(gateways, shuffled):
    fleets, dice = [fleet_of(gateways=gateways) for _ in range(gateways)], random.Random(0)
    numbers = dice.sample(range(256), 256) if shuffled else range(256)
    homes, loads = defaultdict(set), Counter()
    for number in numbers:
        homes[number // GROUP_SIZE].add(replica := send(dice.choice(fleets), ROLLOUT[number]))
        loads[replica] += 1
    misses = sum(map(len, homes.values()))
    assert (256 - misses) / (256 - 16) > (0.95 if gateways == 1 else 0.9)
    assert max(loads.values()) <= (64 + LEAD_REQUESTS if gateways == 1 else 2 * 64)


def test_one_hot_prefix_swamps_no_replica():
    fleet = fleet_of()
    loads = Counter(send(fleet, ROLLOUT[0]) for _ in range(200))
    assert len(loads) == 4 and max(loads.values()) - min(loads.values()) <= LEAD_REQUESTS


def test_affinity_never_queues_a_request_that_could_run_elsewhere():
    fleet = fleet_of(2, rows=3)
    assert [send(fleet, ROLLOUT[0]) for _ in range(6)] == list("000111")


def test_a_short_shared_prefix_and_another_salt_go_by_load():
    fleet = fleet_of()
    assert {send(fleet, ROLLOUT[0][:100] + [n] * 500) for n in range(4)} == set("0123")
    assert {send(fleet, ROLLOUT[0], salt) for salt in "abcd"} == set("0123")


@pytest.mark.parametrize(("kind", "start"), [("adapter", 0), ("image", 300), ("image", 1900)])
def test_a_prefix_depends_on_an_attachment_from_its_start_on(kind, start):
    fleet, attachments = fleet_of(), [(Attachment(kind, digest, start),) for digest in "abcd"]
    homes = [send(fleet, ROLLOUT[0], attachments=own) for own in attachments]
    assert len(set(homes)) == (4 if start < len(ROLLOUT[0]) / 2 else 1)
    assert [send(fleet, ROLLOUT[0], attachments=own) for own in attachments[::-1]] == homes[::-1]


def test_a_conversations_next_turn_follows_the_last():
    fleet = fleet_of()
    first = send(fleet, ROLLOUT[0][:900])
    assert send(fleet, ROLLOUT[0][:1200]) == first


def test_a_replica_that_missed_an_applied_update_is_not_routed_to():
    fleet = Fleet()
    statuses = [status(name) for name in range(3)]
    for one, follows in zip(statuses, (9, 4, 0), strict=True):
        one.control.follows = follows
    fleet.see(statuses)
    fleet.follow(Control(revision=9, recomputed=9), applied=False)
    assert serving(fleet) == ["0", "1"]
    fleet.follow(Control(revision=9, recomputed=9), applied=True)
    assert serving(fleet) == ["0"]


@pytest.mark.parametrize(
    ("recorded", "founders", "served"),
    [
        (None, (), "12"),  # the most common
        (None, ("0",), "0"),
        ("a", (), "0"),
        ("gone", (), "12"),  # single services that were all started on other weights
        ("gone", ("0",), ""),  # a checkpoint that was overwritten under `serve`
    ],
)
def test_which_weights_are_the_committed_ones_before_any_update(recorded, founders, served):
    fleet = Fleet(founders=founders)
    fleet.follow(Control(origin=recorded), applied=True)
    fleet.see([status(name, origin=origin) for name, origin in enumerate("abb")])
    assert serving(fleet) == list(served)


def test_a_request_fails_over_to_the_same_arithmetic_while_any_is_left():
    fleet, sink = Fleet(), SimpleNamespace(tokens=[])
    statuses = [status(name, arithmetic=name[0]) for name in ("a1", "b1", "a2")]
    observer = SimpleNamespace(begin=lambda *_: "")
    routed = RoutedRequest(sink, Submit("r", "g", [1], ChoiceParams(9)), 0, None, observer)
    routed.next_submit(statuses[0])
    fleet.see(statuses[1:])
    fleet.mine["a2"] = 100
    assert place(fleet, routed, False).replica.replica == "b1"  # nothing is delivered yet
    sink.tokens.append(5)
    assert place(fleet, routed, False).replica.replica == "a2"
    fleet.see(statuses[1:2])
    assert place(fleet, routed, False).replica.replica == "b1"


def test_a_prompt_is_only_prefilled_with_its_decoders_arithmetic():
    fleet, here = Fleet(), TransferSetup(machine="here")
    routed = RoutedRequest(
        SimpleNamespace(tokens=[]), Submit("r", "g", [1], ChoiceParams(9)), 0, None, None
    )
    for arithmetic, first in [("a", "prefiller"), ("b", "decoder")]:
        prefiller = status("prefiller", role="prefill", arithmetic=arithmetic, transfers=here)
        fleet.see([prefiller, status("decoder", role="decode", arithmetic="a", transfers=here)])
        assert place(fleet, routed, False).replica.replica == first


def with_room(name, **fields):
    one = status(name, **fields)
    one.capacity = replace(one.capacity, max_adapters=2, image_room=64)
    return one


def routed_with(attachment):
    submit = Submit("r", "g", [1], ChoiceParams(9), attachments=(attachment,))
    return RoutedRequest(SimpleNamespace(tokens=[]), submit, 0, None, None)


@pytest.mark.parametrize("kind", ["adapter", "image"])
def test_an_attachment_keeps_a_request_off_replicas_with_no_room_for_its_kind(kind):
    fleet, routed = Fleet(), routed_with(Attachment(kind, "x"))
    here = TransferSetup(machine="here")
    bare = [status("bare"), status("prefiller", role="prefill", transfers=here)]
    fleet.see([*bare, with_room("able", transfers=here)])
    fleet.mine["able"] = 100
    assert place(fleet, routed, False).replica.replica == "able"
    fleet.see(bare)
    assert place(fleet, routed, False).replica.replica == "bare"  # whose refusal says why


def test_a_prefill_replica_decodes_with_an_adapter_only_if_every_decoder_lacks_it():
    fleet, routed = Fleet(), routed_with(Attachment("adapter", "x"))
    fleet.see([with_room("prefiller", role="prefill"), with_room("d1"), with_room("d2")])
    for lacking, chosen in [("d1", "d2"), ("d2", "prefiller")]:
        routed.lacking.add(lacking)
        assert place(fleet, routed, False).replica.replica == chosen


def test_a_deterministic_gateway_leaves_out_replicas_that_are_not():
    statuses = [status("exact", deterministic=True), status("loose")]
    strict, lenient = Fleet(deterministic=True), Fleet()
    strict.see(statuses)
    lenient.see(statuses)
    assert (serving(strict), serving(lenient)) == (["exact"], ["exact", "loose"])
    assert "--deterministic" in strict.problem(statuses[1])
