"""Weights have one digest and the same bytes, whether from a start, a folder or a push."""

import json
import random
import threading
import time
import weakref

import numpy as np
import pytest

from sluice.kernels import fp8
from sluice.kernels.runtime.base import NUMPY_TYPES
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.weights import copies
from sluice.services.worker.weights.keeper import WeightKeeper
from sluice.services.worker.weights.load import checkpoint_reader, read_weights, tensor_digests
from sluice.services.worker.weights.parameters import EMBEDDING, HEAD, MetaParameters, Parameters
from sluice.services.worker.weights.push_session import NoPushError, PushSession
from sluice.shared.errors import SluiceError
from sluice.shared.model import checkpoint_id
from sluice.shared.model.checkpoint_id import checkpoint_digest, joint_digest
from sluice.shared.model.config import read_model_config, read_mtp_layers
from sluice.shared.model.quantization import Quantization, read_quantization
from sluice.shared.protocol.control import Weights
from sluice.shared.protocol.messages import StageWeights
from sluice.shared.protocol.push_calls import PushCall
from sluice.shared.protocol.pushes import JoinGroup
from tests.services.worker.weights import test_fp8
from tests.services.worker.weights.pushing import Pusher, in_buckets
from tests.services.worker.weights.test_sparse_checkpoints import (
    BLOCKY,
    blocky_tensors,
    publish,
    stacked,
)
from tests.support import wait_for
from tests.tiny_models import COMMON, SPARSE, tiny_tensors, write_tiny_model

NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
RELEASED_DIGEST = "3169a637bd9dd37beb736d2cf69f4e9ea929ee766f53cbe2f00bce36fdfde166"


def trained(tensors, step=1):
    return {name: values * np.float32(1 + step / 8) for name, values in tensors.items()}


def without(tensors, *endings):
    return {name: values for name, values in tensors.items() if not name.endswith(endings)}


class Served(Pusher):
    """A model's parameters and their keeper, with no ops."""

    def __init__(self, runtime, root, config, tensors, dtype="float32", quantize=False):
        self.root, self.config = root, config
        folder = self.folder = self.write(tensors)
        model, quantization = read_model_config(folder), read_quantization(folder, {})
        kind = runtime, dtype, Quantization() if quantize else quantization
        self.meta, self.params = MetaParameters(*kind), Parameters(*kind)
        for params in (self.meta, self.params):
            DecoderModel(model, params, CacheLayout(16, dtype), 1)
        keeper = WeightKeeper(root / "copies", model, self.meta)
        keeper.load_first(self.params, checkpoint_reader(folder, self.meta))
        super().__init__(PushSession(keeper, self.meta, read_mtp_layers(folder)), keeper)

    def write(self, tensors):
        folder = test_fp8.write(self.root / f"step-{len(list(self.root.iterdir()))}", tensors)
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def stage(self, folder):
        return self.keeper.stage(StageWeights(str(folder), str(folder))).result(60).prepared

    def assert_loads_as(self, weights, tensors):
        """Commit the weights, and compare them with those of a start on these tensors."""
        right = {}
        reader = checkpoint_reader(self.write(tensors), self.meta)
        read_weights(self.meta, reader, right.__setitem__)
        assert weights.digest == joint_digest(tensor_digests(right))
        assert self.keeper.load(self.params, weights) == weights.digest
        found = {name: self.params.download(name) for name in self.params.named}
        assert {name: v.tobytes() for name, v in found.items() if v.size} == {
            name: v.tobytes() for name, v in right.items()
        }


@pytest.fixture
def serve(runtime, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(checkpoint_id, "PIECE_BYTES", 4096)  # so that most tensors have several

    def serve(name, tensors=None, changes=None, **options):
        root = tmp_path_factory.mktemp("served")
        config = json.loads((write_tiny_model(name, root / "tiny") / "config.json").read_text())
        config = (COMMON | SPARSE[name] if name in SPARSE else config) | (changes or {})
        return Served(runtime, root, config, tensors or tiny_tensors(name), **options)

    return serve


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "ernie4_5_moe", "deepseek_v32"])
def test_any_order_buckets_names_and_types_give_the_digest_of_a_start(serve, name, dtype):
    served, dice = serve(name, dtype=dtype), random.Random(0)
    for step, form in enumerate([dict, stacked, stacked], 1):
        tensors = trained(tiny_tensors(name), step)
        tensors = {name: values.astype(NUMPY_TYPES["bfloat16"]) for name, values in tensors.items()}
        prefixes, types = ["", "module.", "_orig_mod."], ["f4", "f8", NUMPY_TYPES["bfloat16"]]
        sent = {
            dice.choice(prefixes) + name: values.astype(dice.choice(types))
            for name, values in form(tensors).items()
        }
        sent["visual.position_ids"] = np.arange(3)
        weights = served.push(*in_buckets(sent, dice))
        served.assert_loads_as(weights, tensors)
        assert served.stage(served.write(form(tensors))).digest == weights.digest


@pytest.mark.parametrize("form", ["by tensor", "by row", "by block"])
def test_an_fp8_server_takes_fp8_with_its_scales_in_any_order_and_quantises_the_rest(serve, form):
    changes = BLOCKY | {"quantization_config": test_fp8.FORMATS[form][0]}
    served = serve("deepseek_v32", publish(blocky_tensors(), form)[0], changes)
    stored, dice = publish(blocky_tensors(1), form)[0], random.Random(1)
    for tensors in (stored, blocky_tensors(2)):
        for sent in (tensors, stacked(tensors)):
            served.assert_loads_as(served.push(*in_buckets(sent, dice)), tensors)
    for weight in ("model.layers.1.self_attn.o_proj", "model.layers.1.self_attn.kv_b_proj"):
        for half in (name for name in stored if name.startswith(weight)):
            with pytest.raises(SluiceError, match=f"lacks {weight}"):
                served.push({half: stored[half]}, partial=True)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_what_is_not_sent_keeps_its_values_awake_and_asleep(serve, level):
    old = tiny_tensors("deepseek_v3")
    served, new = serve("deepseek_v3"), trained(old)
    for sent, partial in [(without(new, "correction_bias"), False), ({NORM: old[NORM]}, True)]:
        if level:
            served.keeper.offload(served.params, None, level)
        old = old | sent
        served.assert_loads_as(served.push(sent, partial=partial), old)
    assert not np.array_equal(old[BIAS], new[BIAS])


@pytest.mark.parametrize("level", [0, 2])
def test_a_head_is_tied_unless_it_is_sent_with_values_of_its_own(serve, level):
    served, new = serve("qwen2"), trained(tiny_tensors("qwen2"))
    own = new | {HEAD: -new[EMBEDDING]}
    for sent, partial, meant in [
        (new | {HEAD: new[EMBEDDING]}, False, new),
        (own, False, own),
        ({NORM: -new[NORM]}, True, own | {NORM: -new[NORM]}),
        (new, False, new),
    ]:
        if level:
            served.keeper.offload(served.params, None, level)
        served.assert_loads_as(served.push(sent, partial=partial), meant)
        assert served.params.is_tied(HEAD) == (HEAD not in meant)


def with_last(values, last):
    values = values.copy()
    values.flat[-1] = last
    return values


FAULTS = {
    "has model.layers.9.mlp.up_proj.weight, which": lambda t: {UP.replace("1", "9"): t[UP]},
    "has the shape": lambda t: {UP: t[UP].T},
    "holds NaN": lambda t: {UP: with_last(t[UP], np.nan).astype(NUMPY_TYPES["bfloat16"])},
    "infinity as bfloat16": lambda t: {UP: with_last(t[UP].astype("f8"), 1e300)},
    "no float type": lambda t: {UP: t[UP].astype("i4")},
    "in FP8, which is served as": lambda t: {UP: fp8.narrow(t[UP])},
    "weight_scale, which": lambda t: {f"{UP}_scale": np.ones(1, "f4")},
    "twice": lambda t: {UP: t[UP], f"module.{UP}": t[UP]},
    "more experts": lambda t: {"model.layers.0.mlp.experts.down_proj": np.ones((999, 1, 1), "f4")},
}


def test_a_bad_tensor_fails_its_call_after_the_wire_is_drained_and_the_next_push_works(serve):
    served, new = serve("qwen3", dtype="bfloat16"), trained(tiny_tensors("qwen3"))
    rest = without(new, UP)
    for cause, fault in FAULTS.items():
        served.call("open")
        served.drained = 0
        with pytest.raises(SluiceError, match=cause):
            served.call("receive", fault(new) | rest)
        for action in ("receive", "bucket", "end"):
            with pytest.raises(NoPushError, match=cause):
                served.call(action, new)
        assert served.drained == len(fault(new) | rest) + 2 * len(new)
    with pytest.raises(SluiceError, match=f"lacks {UP}"):
        served.push(rest)
    served.assert_loads_as(served.push(new), new)


def test_unmarked_buckets_end_when_whole_and_two_rounds_never_mix(serve):
    served, old = serve("qwen3"), tiny_tensors("qwen3")
    halves = [[name for name in sorted(old) if ("layers" in name) == half] for half in (0, 1)]

    def send(step, half, version=None, **changes):
        tensors = {name: trained(old, step)[name] for name in halves[half]} | changes
        return served.call("bucket", tensors, version=version)

    def ends_as(progress, step):
        served.assert_loads_as(served.seal(progress), trained(old, step))

    assert not send(1, 0).has_ended  # and the trainer begins again
    assert not send(2, 0).has_ended
    ends_as(send(2, 1), 2)

    assert not send(3, 0, "three").has_ended
    assert not send(4, 1, "four").has_ended
    ends_as(send(4, 0, "four"), 4)

    with pytest.raises(SluiceError, match="holds NaN"):  # and the trainer goes on regardless
        send(5, 0, **{NORM: old[NORM] * np.nan})
    assert not send(5, 1).has_ended
    assert not send(6, 0).has_ended
    ends_as(send(6, 1), 6)

    first = halves[0][0]
    for wrong in ({first: old[NORM][1:]}, {"unknown": old[NORM], first: old[first]}):
        with pytest.raises(SluiceError, match=r"shape|unknown"):  # before any tensor has come
            served.call("bucket", wrong)
        assert not served.call("bucket", without(old, first)).has_ended
        assert not served.call("bucket", {first: trained(old, 7)[first]}).has_ended
        ends_as(served.call("bucket", without(trained(old, 7), first)), 7)

    send(7, 0)
    with pytest.raises(SluiceError, match="lacks"):
        served.call("settle")
    assert not send(8, 1).has_ended
    served.call("send")  # another trainer joins
    assert not send(9, 0).has_ended


def test_buffers_and_draft_layers_may_follow_the_bucket_that_made_a_round_whole(serve):
    served = serve("deepseek_v3", changes={"num_nextn_predict_layers": 1})
    old = tiny_tensors("deepseek_v3")
    for step in (1, 2):
        new = trained(old, step) | {name: old[name] for name in old if "correction_bias" in name}
        served.keeper.load(served.params, served.seal(served.call("bucket", without(new, "_bias"))))
        assert served.call("bucket", {"model.layers.3.enorm.weight": old[NORM]}).push is None
        late = {BIAS: old[BIAS] + step}
        served.assert_loads_as(served.seal(served.call("bucket", late)), new | late)
    assert not served.call("bucket", late).has_ended  # it is the next round's first


def test_a_silence_a_sleep_or_a_folder_calls_a_push_off(serve):
    served, new = serve("qwen3"), trained(tiny_tensors("qwen3"))
    served.seconds = 0.01
    served.call("open")
    time.sleep(0.02)
    with pytest.raises(NoPushError, match="No call came for --weight-push-timeout"):
        served.call("receive", new)
    served.seconds = 600
    for cause, interrupt in {
        "Another weight update": lambda: served.stage(served.write(tiny_tensors("qwen3"))),
        "went to sleep": lambda: served.keeper.offload(served.params, None, 1),
    }.items():
        served.call("open")
        served.call("receive", {NORM: new[NORM]})
        interrupt()
        with pytest.raises(SluiceError, match=cause):
            served.call("receive", without(new, NORM))
    served.assert_loads_as(Weights(served.keeper.digest, "", "gone"), tiny_tensors("qwen3"))


def test_a_push_is_sealed_before_its_copy_on_disk_and_the_next_waits_for_that(serve, monkeypatch):
    served, new = serve("qwen3"), trained(tiny_tensors("qwen3"))
    disk_is_free, put = threading.Event(), copies.DiskCopies.put
    monkeypatch.setattr(
        copies.DiskCopies, "put", lambda *args: disk_is_free.wait(60) and put(*args)
    )
    served.assert_loads_as(weights := served.push(new), new)
    assert not (served.root / "copies" / weights.digest).exists()
    threading.Timer(0.05, disk_is_free.set).start()
    served.call("bucket", without(trained(new), NORM))  # which overwrites the host copy
    served.assert_loads_as(weights, new)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_folder_needs_no_config_but_may_not_be_an_adapter(serve, name):
    served, new = serve(name), trained(tiny_tensors(name))
    for path in (folder := served.write(new)).glob("*.json"):
        path.unlink()
    served.assert_loads_as(Weights(served.stage(folder).digest, "", "gone"), new)
    (folder / "adapter_config.json").write_text("{}")
    assert "PEFT adapter" in served.stage(folder.rename(served.root / "adapter")).error


def test_weights_that_the_last_release_committed_still_load(serve, monkeypatch):
    """A released database names them by a digest of whole tensors."""
    ones = {name: np.ones_like(values) for name, values in tiny_tensors("qwen2").items()}
    served = serve("qwen2")
    released = Weights(RELEASED_DIGEST, "", str(served.write(ones)))
    assert served.keeper.load(served.params, released) == RELEASED_DIGEST
    assert (served.params.download(EMBEDDING) == 1).all()
    with pytest.raises(SluiceError, match="missing or damaged"):
        served.keeper.load(served.params, Weights(RELEASED_DIGEST, "", str(served.folder)))
    monkeypatch.setattr(checkpoint_id, "PIECE_BYTES", 1 << 26)  # so that each tensor is one
    assert serve("qwen2", ones).keeper.digest == RELEASED_DIGEST


def test_a_join_pins_shared_slabs_which_a_deep_sleep_frees(serve, runtime, monkeypatch):
    served, slabs, pin = serve("qwen3_moe"), [], runtime.device.pinned_beside_work
    monkeypatch.setattr(copies, "SLAB_BYTES", 1 << 18)

    def pinned(nbytes):
        slabs.append((weakref.ref(slab := pin(nbytes)), nbytes))
        return slab

    monkeypatch.setattr(runtime.device, "pinned_beside_work", pinned)
    served.call("send", order=JoinGroup("trainer", "gloo", "127.0.0.1", 1, 1, 2))
    wait_for(lambda: sum(n for _, n in slabs) >= served.meta.nbytes, "the pinning")
    pinned_ahead = len(slabs)
    for step in (1, 2):
        new = trained(tiny_tensors("qwen3_moe"), step)
        served.assert_loads_as(served.push(new), new)
    assert len(slabs) == pinned_ahead and max(nbytes for _, nbytes in slabs) <= 1 << 18
    assert len(slabs) <= served.meta.nbytes // (1 << 18) + 2 and all(slab() for slab, _ in slabs)
    served.keeper.offload(served.params, None, 2)
    assert not any(slab() for slab, _ in slabs)


def test_the_digest_covers_every_piece_and_their_order(serve):
    served, old = serve("qwen3"), tiny_tensors("qwen3")
    values = old[EMBEDDING].reshape(-1)  # 1,024 to a piece
    swapped = np.concatenate([values[1024:2048], values[:1024], values[2048:]])
    changed = [values, swapped, with_last(values, 7)]
    sent = ({EMBEDDING: one.reshape(old[EMBEDDING].shape)} for one in changed)
    digests = [served.push(old | one).digest for one in sent]
    assert digests[0] == served.keeper.digest and len(set(digests)) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_start_reads_again_only_what_it_does_not_serve_as_stored(serve, monkeypatch, dtype):
    tensors = tiny_tensors("qwen3") | {"visual.proj": np.ones(3, "f4")}
    served, again, read = serve("qwen3", tensors, dtype=dtype), [], checkpoint_id._read
    by_a_gateway = checkpoint_digest(served.folder)
    monkeypatch.setattr(
        checkpoint_id, "_read", lambda one, piece: again.append(one.label[0]) or read(one, piece)
    )
    assert checkpoint_digest(served.folder, served.keeper.first_hashes) == by_a_gateway
    assert set(again) == ({"visual.proj"} if dtype == "float32" else set(tensors))


def test_tensors_are_taken_straight_from_the_devices_memory(serve, runtime):
    served, new = serve("qwen3_moe", dtype="bfloat16"), trained(tiny_tensors("qwen3_moe"))

    def receive(sink):
        for count, (name, values) in enumerate(stacked(new).items()):
            tensor = runtime.tensor(values, dtype := ["bfloat16", "float32"][count % 2])
            sink.put_from(name, NUMPY_TYPES[dtype], values.shape, tensor.data_ptr(), runtime.device)

    progress = served.session.handle(PushCall("push", "bucket", 60), receive)
    served.assert_loads_as(served.seal(progress), new)
