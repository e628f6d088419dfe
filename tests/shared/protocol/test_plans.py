"""A plan on the wire."""

from copy import deepcopy

from msgspec import msgpack

from sluice.shared.protocol.messages import Admit, ChoiceParams, Plan


def test_a_groups_prefix_is_sent_once_and_every_prompt_arrives_whole():
    first, second = list(range(1000, 1512)), list(range(2000, 2512))
    prompts = [(first, 0), (first, 496), (first[:100], 96), (first, 496), *[(second, 512)] * 20]
    admit = [
        Admit(row, row, [*prefix, row], cached, 600, [1], ChoiceParams(8), len(prefix) + 1)
        for row, (prefix, cached) in enumerate(prompts)
    ]
    plan = Plan("one", 0, admit=admit, rows=[0], counts=[1])
    before, wire = deepcopy(plan), msgpack.encode(plan.packed())
    assert msgpack.decode(wire, type=Plan) == plan == before
    assert len(wire) < len(msgpack.encode(plan)) / 4
