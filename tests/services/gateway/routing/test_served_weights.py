"""How a gateway tells its own MODEL's replicas from those of another with the same config."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from sluice.services.gateway.routing.fleet import Fleet
from sluice.shared.model import checkpoint_id
from sluice.shared.model.checkpoint_id import checkpoint_digest
from sluice.shared.protocol.control import CheckpointId, Control, Weights
from tests.services.gateway.routing.test_fleet import serving, status

A, B = CheckpointId("/a", digest="a"), CheckpointId("/b", digest="b")


def saved(folder, tensors, sharded=False):
    folder.mkdir()
    weight_map = {name: f"{name}.safetensors" for name in tensors}
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return folder
    for name, file in weight_map.items():
        save_file({name: tensors[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_the_digest_follows_every_value_and_not_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_id, "READ_BYTES", 1024)
    tensors = {"large": np.arange(10_000, dtype=np.float32), "small": np.zeros(9, np.float32)}
    digest = checkpoint_digest(saved(tmp_path / "whole", tensors))
    sharded = saved(tmp_path / "shards", tensors, sharded=True)
    assert digest and digest == checkpoint_digest(sharded)
    for name, values in tensors.items():
        one_changed = values + (np.arange(len(values)) == len(values) // 7).astype(np.float32)
        assert checkpoint_digest(saved(tmp_path / name, tensors | {name: one_changed})) != digest
    (sharded / "small.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert checkpoint_digest(sharded) is None and checkpoint_digest(tmp_path) is None


@pytest.mark.parametrize(
    ("mine", "its", "verdict"),
    [
        (A, CheckpointId("/elsewhere", digest="a"), True),
        (A, CheckpointId("/a", digest="b"), False),
        (CheckpointId("o/a", "o/a@main"), CheckpointId("o/a", "o/a@main", "a"), True),
        (CheckpointId("o/b", "o/b@main"), CheckpointId("o/a", "o/a@main", "a"), False),
        (CheckpointId("o/a", "o/a@v2"), CheckpointId("o/a", "o/a@main", "a"), False),
        (CheckpointId("/b", served_name="b"), CheckpointId("/a", None, "a", "a"), False),
        (CheckpointId("/a"), A, True),
        (CheckpointId("/tokenizer"), A, None),
    ],
)
def test_checkpoints_are_compared_by_the_best_evidence(mine, its, verdict):
    assert mine.matches(its) is verdict and its.matches(mine) is verdict


def test_a_gateway_with_no_weight_files_moves_to_a_replica_that_names_its_model():
    fleet, old = Fleet(checkpoint=CheckpointId("/b")), status("a", origin="a", checkpoint=A)
    fleet.follow(Control(origin="a"), applied=True)
    fleet.see([old])
    fleet.see([old, status("b", origin="b", checkpoint=B)])
    assert (serving(fleet), fleet.weights.proposal) == (["b"], ("a", "b"))


@pytest.mark.parametrize("recorded", [None, "a", "gone"])
def test_a_replica_whose_weights_cannot_be_checked_is_kept_out_with_the_remedy(recorded):
    fleet = Fleet(checkpoint=CheckpointId("/tokenizer"))
    fleet.follow(Control(origin=recorded), applied=True)
    fleet.see([unchecked := status("a", origin="a", checkpoint=A)])
    assert (serving(fleet), fleet.weights.proposal) == ([], None)
    assert "--served-model-name" in fleet.problem(unchecked)


def test_a_gateway_serves_again_once_another_models_replicas_have_gone():
    fleet, own = Fleet(checkpoint=A), status("a", origin="a", checkpoint=A)
    fleet.follow(Control(origin="a"), applied=True)
    fleet.see([own, status("b", origin="b", checkpoint=B)])
    fleet.follow(Control(revision=1, origin="b"), applied=True)
    assert serving(fleet) == []
    fleet.see([own])
    assert (serving(fleet), fleet.weights.proposal) == (["a"], ("b", "a"))


@pytest.mark.parametrize(
    ("mine", "served"),
    [
        (A, ["a"]),
        (CheckpointId("/a", digest="overwritten"), ["a"]),
        (CheckpointId("/step", digest="step"), ["a"]),
        (B, []),
        (CheckpointId("/tokenizer"), []),
    ],
)
def test_an_update_is_served_by_the_gateways_of_the_model_that_it_updated(mine, served):
    fleet = Fleet(checkpoint=mine)
    fleet.follow(Control(weights=Weights("d", "v", "/step"), updated_model=A), applied=True)
    fleet.see([status("a", checkpoint=A)])
    assert serving(fleet) == served
