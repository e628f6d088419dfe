"""How the gateway holds and writes sampling masks and routed experts."""

import base64
import io

import numpy as np
import pytest

from sluice.services.gateway.api import replay
from sluice.services.gateway.generation.deltas import RoutedExperts
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.http.errors import reply_too_large
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.inputs.replay import WantedMasks, WantedRoutes
from sluice.services.gateway.routing.prefixes import attach_prefixes
from sluice.shared.protocol.messages import Delta, Extras, Output
from sluice.shared.replay import RouteShape

VOCAB, LIMIT = 2**15, 2**20
EVERY_ID = b"\xff" * (VOCAB // 8)


def output_of(stream=False, **wanted):
    def hold(size):
        if size > LIMIT:
            raise reply_too_large("Too much.", None)

    fields = {"prompt_field": "", "top_logprobs": None, "prompt_top_logprobs": None}
    job = Job(options=Options(), prompts=[[1, 2]], stream=stream, **fields, **wanted)
    return JobOutput(job, [b"a"], hold)


def delta(position, finish=None, **extras):
    return Delta("", position, [0], [0.0], None, 0, finish, extras=[Extras(**extras)])


@pytest.mark.parametrize(("is_read", "delivered"), [(False, 8), (True, 20)])
def test_masks_that_wait_are_charged_as_the_ids_that_they_will_be(is_read, delivered):
    masks = WantedMasks.of(Options(top_p=0.9), VOCAB, has_grammar=False)
    output = output_of(stream=True, masks=masks)
    for position in range(20):
        output.choices[0].add(delta(position, mask=EVERY_ID))
        if is_read:
            output.take()
    assert output.choices[0].delivered == delivered
    assert (output.error and output.error.code) == (None if is_read else "reply_too_large")


def test_a_replica_that_keeps_no_experts_fails_the_request_by_name():
    output = output_of(routes=WantedRoutes(RouteShape(2, 2, 8), 0, ""))
    output.choices[0].add(delta(0, experts=bytes(8)))
    output.choices[0].add(delta(1, "length"))
    assert "Every worker needs --enable-return-routed-experts" in str(output.error)


@pytest.mark.parametrize("users", [1, replay.USERS_TO_KEEP])
@pytest.mark.parametrize("shape", [RouteShape(5, 2, 256), RouteShape(7, 1, 300)])
def test_experts_in_many_parts_are_one_array_in_every_form(shape, users):
    experts = np.random.default_rng(0).integers(shape.experts, size=(30000, *shape[:2]))
    prefix, own = (part.astype(shape.dtype).tobytes() for part in np.split(experts, [16000]))
    output = Output(deltas=[delta(0, prefix=0) for _ in range(users)], prefixes=[prefix])
    attach_prefixes(output)

    def decoded(value):
        return base64.b64decode(b"".join(value.parts)[1:-1], validate=True)

    for one in output.deltas:
        routed = RoutedExperts(shape, 0, len(experts), one.extras[0].prefix, bytearray(own))
        assert decoded(replay.experts_as_int32(routed)) == experts.astype("<i4").tobytes()
        loaded = np.load(io.BytesIO(decoded(replay.experts_as_npy(routed))))
        assert loaded.dtype == shape.dtype and np.array_equal(loaded, experts)
        fields = replay.experts_as_object(routed, "int16")
        assert fields["dtype"] == ("uint8" if shape.experts == 256 else "int16")
        assert decoded(fields["data"]) == experts.astype(fields["dtype"]).tobytes()


def test_a_server_without_the_flags_says_so_to_sglangs_clients_and_not_to_vllms(gateway):
    asked = gateway.http.post("/generate", json={"input_ids": [5], "return_routed_experts": True})
    assert "needs a server with --enable-return-routed-experts" in asked.json()["error"]["message"]
    body = {"token_ids": [5], "sampling_params": {"routed_experts_prompt_start": 1}}
    [choice] = gateway.http.post("/inference/v1/generate", json=body).json()["choices"]
    assert choice["routed_experts"] is None and choice["sampling_mask"] is None
