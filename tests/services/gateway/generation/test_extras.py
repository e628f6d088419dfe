"""How the gateway holds and writes sampling masks and routed experts."""

import asyncio
import base64
import io
import json
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from sluice.services.gateway.api import replay
from sluice.services.gateway.generation.deltas import RoutedExperts
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.response import GenerationResponse
from sluice.services.gateway.http.errors import reply_too_large
from sluice.services.gateway.http.lazy_json import WRITE_BYTES, next_write, next_writes, parts_of
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.inputs.replay import WantedMasks, WantedRoutes
from sluice.services.gateway.routing.prefixes import SharedPrefixes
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


@pytest.mark.parametrize("users", [1, 4])
@pytest.mark.parametrize("shape", [RouteShape(5, 2, 256), RouteShape(7, 1, 300)])
def test_experts_in_many_parts_are_one_array_in_every_form(shape, users):
    experts = np.random.default_rng(0).integers(shape.experts, size=(30000, *shape[:2]))
    prefix, own = (part.astype(shape.dtype).tobytes() for part in np.split(experts, [16000]))
    output = Output(deltas=[delta(0, prefix=0) for _ in range(users)], prefixes=[prefix])
    SharedPrefixes().attach(output)

    def decoded(value):
        (before, bulk, after), more = next_writes(value.parts)
        data = b"".join(bulk.parts)
        assert len(data) == bulk.size and not more
        return base64.b64decode((before + data + after)[1:-1], validate=True)

    for one in output.deltas:
        routed = RoutedExperts(shape, 0, len(experts), one.extras[0].prefix, bytearray(own))
        assert decoded(replay.experts_as_int32(routed)) == experts.astype("<i4").tobytes()
        loaded = np.load(io.BytesIO(decoded(replay.experts_as_npy(routed))))
        assert loaded.dtype == shape.dtype and np.array_equal(loaded, experts)
        fields = replay.experts_as_object(routed, "int16")
        assert fields["dtype"] == ("uint8" if shape.experts == 256 else "int16")
        assert decoded(fields["data"]) == experts.astype(fields["dtype"]).tobytes()


def test_a_group_that_begins_in_several_steps_shares_its_prefixs_base64_until_it_ends():
    shape, prefixes, writes = RouteShape(6, 2, 256), SharedPrefixes(), []
    data = np.random.default_rng(0).bytes(3 * WRITE_BYTES)
    outputs = [Output(deltas=[delta(0, prefix=0)], prefixes=[one]) for one in (data, data, b"abc")]
    for output in outputs:
        prefixes.attach(output)
    first, second, other = (output.deltas[0].extras[0].prefix for output in outputs)
    for prefix in (first, second):
        routed = RoutedExperts(shape, 0, len(data) // shape.nbytes, prefix, bytearray())
        writes.append(list(replay.experts_as_object(routed, "int16")["data"].parts)[2:-1])
        assert b"".join(writes[-1]) == base64.b64encode(data)
    assert [a is b for a, b in zip(*writes, strict=True)] == [True] * 4
    assert other.encodings.users == 1
    kept = weakref.ref(first.encodings)
    del outputs, first, second, prefix, routed
    assert kept() is None


@pytest.mark.parametrize("text", [5, 2 * WRITE_BYTES])
def test_a_reply_states_its_length_if_only_its_experts_are_large(text):
    shape, sent = RouteShape(5, 2, 256), []
    experts = np.random.default_rng(0).integers(256, size=200_000, dtype=np.uint8)

    def parts():
        routed = RoutedExperts(shape, 0, len(experts) // 10, b"", bytearray(experts))
        return parts_of([replay.experts_as_int32(routed), "a" * text])

    async def send(message):
        sent.append(message)

    response = GenerationResponse(SimpleNamespace(output=output_of()), None)
    asyncio.run(response._send_whole(parts(), True, send))
    start, *bodies = sent
    whole = b"".join(message["body"] for message in bodies)
    assert json.loads(whole) == [base64.b64encode(experts.astype("<i4")).decode(), "a" * text]
    assert [one.get("more_body", False) for one in bodies] == [*[True] * (len(bodies) - 1), False]
    length = dict(start["headers"]).get(b"content-length")
    assert length == (b"%d" % len(whole) if text == 5 else None)
    streamed = parts()  # a stream takes no Bulk
    assert b"".join(iter(lambda: next_write(streamed)[0], b"")) == whole


@pytest.mark.parametrize("tokens", [0, 1, 5, 700])
def test_masks_of_any_size_are_written_as_their_ids(tokens):
    rng, wanted = np.random.default_rng(tokens), WantedMasks(VOCAB, 50, 50)
    sizes = rng.choice([1, 2, 50, VOCAB // 32], tokens, p=[0.3, 0.3, 0.39, 0.01])
    lists = [np.sort(rng.choice(VOCAB, size, replace=False)).tolist() for size in sizes]
    lists[-2:] = [[0, VOCAB - 1], list(range(VOCAB))][:tokens]

    def mask(ids):
        if len(ids) < VOCAB // 32:
            return Extras(np.array(ids, "<i4").tobytes())
        return Extras(np.packbits(np.isin(np.arange(VOCAB), ids), bitorder="little").tobytes())

    written = b"".join(replay.masks_as_lists(list(map(mask, lists)), wanted).parts)
    assert written == json.dumps(lists, separators=(",", ":")).encode()


def test_a_server_without_the_flags_says_so_to_sglangs_clients_and_not_to_vllms(gateway):
    asked = gateway.http.post("/generate", json={"input_ids": [5], "return_routed_experts": True})
    assert "needs a server with --enable-return-routed-experts" in asked.json()["error"]["message"]
    body = {"token_ids": [5], "sampling_params": {"routed_experts_prompt_start": 1}}
    [choice] = gateway.http.post("/inference/v1/generate", json=body).json()["choices"]
    assert choice["routed_experts"] is None and choice["sampling_mask"] is None
