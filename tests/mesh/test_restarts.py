"""`sluice serve` on real weights: the tiers, an update under load, and restarts over one store."""

import contextlib
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from sluice.shared.model.folder import find_folder
from tests.rig.client import Client
from tests.rig.mesh import P_BLOCKS, P_CACHED, P, store_files, variables
from tests.rig.reference import check, write_checkpoint
from tests.server import environment, serving
from tests.support import DATA, SMOLLM2, wait_for

BASE = "HuggingFaceTB/SmolLM2-135M"
GOLDENS = json.loads((DATA / "smollm2.json").read_text())
EXAMPLE = Path(__file__).parents[2] / "examples" / "rollout.py"


@contextlib.contextmanager
def client_of(model, env=None, **settings):
    settings = {"served_model_name": "policy", "block_size": 4, "kv_fetch": "auto"} | settings
    with serving(model, env=variables(num_device_blocks=256, **settings) | (env or {})) as server:
        yield Client(server.url)


def serve_goldens(client, model):
    """Return how many prompt tokens came from a cache."""
    goldens = GOLDENS[model][:2]
    outputs = [client.start(one["prompt_ids"], len(one["output_ids"])) for one in goldens]
    for output, golden in zip(outputs, goldens, strict=True):
        assert output.result().tokens == golden["output_ids"]
        assert output.logprobs == pytest.approx(golden["output_logprobs"], abs=5e-3)
    return sum(output.cached for output in outputs)


def test_smollm2_through_the_tiers_an_update_and_a_restart(smollm2_folder, tmp_path):
    base, store = find_folder(BASE, weights=True), tmp_path / "store"
    with client_of(smollm2_folder, kv_store=store, data_dir=tmp_path / "data") as client:
        first = client.generate(P, 8)
        wait_for(lambda: len(store_files(store)) == 51, "P to be written")
        for tiers in (["device"], ["device", "host"]):
            client.wait_until_idle()
            client.do("cache/clear", tiers=tiers)
            again = client.generate(P, 8)
            assert (again.cached, again.tokens) == (196, first.tokens)
            assert again.logprobs == pytest.approx(first.logprobs, abs=1e-3)

        assert serve_goldens(client, SMOLLM2) == 0
        load = [client.start([100 + n, 7], 1000).wait_for_tokens() for n in range(3)]
        client.do("weights", model=BASE, version="base")
        assert serve_goldens(client, BASE) == 0
        client.do("abort")
        assert [output.result().version for output in load] == ["base"] * 3

        command = [sys.executable, EXAMPLE, smollm2_folder, "--url", client.url]
        printed = subprocess.check_output(command, env=environment(), text=True).splitlines()
        assert (printed[0], printed[5], len(printed)) == ("weights base", "weights step-1", 10)

        client.do("cache/clear")
        assert serve_goldens(client, SMOLLM2) == 0
        wait_for(lambda: len(store_files(store)) >= 14, "the goldens to be written")
        client.wait_until_idle()
    with client_of(base, kv_store=store, data_dir=tmp_path / "data", kv_fetch="always") as client:
        assert serve_goldens(client, BASE) == 0


@pytest.mark.parametrize("kind", ["folder and SQLite", "Redis and PostgreSQL"])
def test_a_store_outlives_restarts_and_serves_only_the_same_weights(kind, request, tmp_path):
    settings = {"data_dir": tmp_path / "data", "kv_fetch": "always", "block_size": 16}
    if kind == "folder and SQLite":
        settings["kv_store"] = tmp_path / "store"
    else:
        settings["kv_store"] = request.getfixturevalue("redis_url")
        settings["database_url"] = request.getfixturevalue("postgres_url")
    settings["api_server_count"] = 2  # they migrate one database at once

    def entries():
        if kind == "folder and SQLite":
            return len(store_files(settings["kv_store"]))
        return redis.Redis.from_url(settings["kv_store"]).zcard("sluice:kv:v1:used")

    def cached(client, seed):
        check(output := client.generate(P), lambda version: seed)
        return output.cached

    model = write_checkpoint(tmp_path / "model", 0)
    with client_of(model, {"PYTHONHASHSEED": 1}, **settings) as client:
        client.do("cache/clear")  # so that the generation must be remembered
        assert cached(client, 0) == 0
        wait_for(lambda: entries() == P_BLOCKS, "P to be written")
        client.do("pause")
        epoch = client.do("sleep", level=2)["epoch"]
    assert not list(tmp_path.glob("data/weights/*/*"))
    with client_of(model, {"PYTHONHASHSEED": 2}, **settings) as client:
        status = client.status()
        assert (status["paused"], status["sleeping"], status["epoch"]) == (False, False, epoch + 1)
        assert cached(client, 0) == P_CACHED
    with client_of(write_checkpoint(model, 1), **settings) as client:
        assert cached(client, 1) == 0


def test_the_same_weights_under_another_rope_share_no_kv(rig, tmp_path):
    rig.put_in_every_tier()
    # A copy of its database, for the same generation.
    with sqlite3.connect(rig.folder / "sluice.db") as source:
        source.backup(sqlite3.connect(tmp_path / "sluice.db"))
    settings = {"kv_store": rig.store, "data_dir": tmp_path, "kv_fetch": "always", "block_size": 16}
    for theta, cached in [(1e4, P_CACHED), (500, 0)]:
        with client_of(write_checkpoint(tmp_path / "m", 0, rope_theta=theta), **settings) as client:
            assert client.generate(P).cached == cached
