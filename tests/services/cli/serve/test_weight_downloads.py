"""Of a hub model's weights, only the files that transformers would load are fetched."""

import json
import subprocess
import sys

import pytest

from tests.saved_checkpoints import INDEX, SINGLE
from tests.services.cli.serve.test_download import Hub, handler_for
from tests.services.cli.support import TINY_CONFIG, http_server

SHARD = "model-00001-of-00001.safetensors"
FETCH = """
import sys
from sluice.shared.model.folder import find_folder
for name in sys.argv[1:]:
    find_folder(name, weights=True)
"""


def repo(*files, shard=SHARD, **config):
    return {file: file.encode() for file in (*files, shard)} | {
        "config.json": json.dumps(TINY_CONFIG | config).encode(),
        INDEX: json.dumps({"weight_map": {"w": shard}}).encode(),
    }


REPOS = {
    "a/single": (repo(SINGLE), SINGLE),
    "a/shards": (repo("model-00001-of-00009.safetensors"), SHARD),
    "a/renamed": (repo(shard="layers-0.safetensors"), "layers-0.safetensors"),
    "a/named": (repo("ema.safetensors", transformers_weights="ema.safetensors"), "ema.safetensors"),
}


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    hub = Hub({name: files for name, (files, _) in REPOS.items()})
    hub.release_weights.set()
    with http_server(handler_for(hub)) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path_factory.mktemp("hub"))}
        subprocess.run([sys.executable, "-c", FETCH, *REPOS], env=env, check=True, timeout=120)
    # With all in the cache, no hub is needed.
    env["HF_HUB_OFFLINE"] = "1"
    subprocess.run([sys.executable, "-c", FETCH, *REPOS], env=env, check=True, timeout=120)
    return hub.downloads


@pytest.mark.parametrize("name", REPOS)
def test_only_the_weights_that_count_are_fetched(downloads, name):
    own = [path for path in downloads if path.startswith(name) and path.endswith(".safetensors")]
    assert own == [f"{name}/{REPOS[name][1]}"]
