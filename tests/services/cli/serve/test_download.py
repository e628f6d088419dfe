"""Serving by hub name, against a local stand-in for the hub."""

import hashlib
import json
import os
import signal
import threading
from dataclasses import dataclass, field

import pytest

from tests.pooling_models import modules
from tests.server import launched, serving
from tests.services.cli.support import (
    TINY_CONFIG,
    TINY_FLAGS,
    QuietHandler,
    http_server,
    start_error,
)
from tests.support import wait_for
from tests.tiny_models import SPARSE

COMMIT = "c0" * 20
QWEN3_235B_FP8 = {
    "model_type": "qwen3_moe",
    "num_attention_heads": 64,
    "head_dim": 128,
    "moe_intermediate_size": 1536,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@dataclass
class Hub:
    repos: dict
    env: dict = field(default_factory=dict)
    downloads: list = field(default_factory=list)
    release_weights: threading.Event = field(default_factory=threading.Event)


def handler_for(hub):
    class Handler(QuietHandler):
        def do_GET(self):
            path = self.path.partition("?")[0].removeprefix("/api/models")
            owner, name, action, *rest = [*path.strip("/").split("/"), "", ""]
            files = hub.repos.get(f"{owner}/{name}")
            if files is None:
                self.reply(404, {"error": "Not found"}, {"X-Error-Code": "RepoNotFound"})
            elif action == "tree":
                entries = [{"path": path, "size": len(data)} for path, data in files.items()]
                self.reply(200, [entry | {"type": "file", "oid": COMMIT} for entry in entries])
            elif action == "resolve":
                file = "/".join(filter(None, rest[1:]))
                self.send_file(f"{owner}/{name}/{file}", files[file])
            else:
                siblings = [{"rfilename": path} for path in files]
                self.reply(200, {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings})

        do_HEAD = do_GET

        def send_file(self, path, data):
            if self.command == "GET":
                hub.downloads.append(path)
                if path.endswith(".safetensors"):
                    hub.release_weights.wait()
            etag = hashlib.sha1(data).hexdigest()
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": etag})

    return Handler


@pytest.fixture
def hub(tiny_model, tmp_path):
    def model(**changes):
        config = json.dumps(TINY_CONFIG | changes).encode()
        return {"config.json": config, "model.safetensors": b"not weights"}

    words = {path.name: path.read_bytes() for path in tiny_model.glob("tokenizer*")}
    words["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    hub = Hub({"a/tiny": model(), "a/mamba": model(model_type="mamba"), "a/words": words})
    index = json.dumps({"weight_map": {"ernie.norm.weight": "part.safetensors"}}).encode()
    hub.repos |= {
        "a/qwen-fp8": model(**QWEN3_235B_FP8),
        "a/gemma": model(model_type="gemma3_text", attn_logit_softcapping=50.0),
        "a/pooled": model()
        | {"modules.json": json.dumps(modules("sentence_transformers", "Pooling")).encode()}
        | {"1_Pooling/config.json": b"{}", "sentence_bert_config.json": b'{"do_lower_case": true}'},
        "a/latent": model(**SPARSE["deepseek_v3"]),
        "a/mxfp8": model() | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "MXFP8"}}'},
        "a/awq": model(
            **QWEN3_235B_FP8 | {"quantization_config": {"quant_method": "awq"}, "hidden_size": 128}
        ),
        "baidu/ERNIE-4.5-21B-A3B-Base-Paddle": model(model_type="ernie4_5_moe"),
        "a/tuned-ernie": {
            "config.json": model(model_type="ernie4_5")["config.json"],
            "model.safetensors.index.json": index,
            "part.safetensors": b"not weights",
        },
    }
    with http_server(handler_for(hub)) as url:
        hub.env = {"HF_ENDPOINT": url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub"}
        hub.env |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        yield hub
        hub.release_weights.set()


def test_a_wrong_hub_name_gets_one_message(hub):
    assert "a/absent is not a folder" in start_error("serve", "a/absent", env=hub.env)


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub):
    hub.release_weights.set()
    assert "'mamba'" in start_error("serve", "a/mamba", env=hub.env)
    assert hub.downloads == ["a/mamba/config.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a/qwen-fp8 -tp 16", "each rank 96, and FP8 scales by block need multiples of 128. Use 4"),
        ("a/latent --kv-cache-dtype fp8", "has no FP8 form. Leave out --kv-cache-dtype."),
        ("a/mxfp8", "quantised weights with ModelOpt's MXFP8"),
        ("a/awq -tp 16", "each rank 96, and asymmetric INT4 in groups of 128 needs multiples of"),
        ("baidu/ERNIE-4.5-21B-A3B-Base-Paddle", "variant, baidu/ERNIE-4.5-21B-A3B-Base-PT."),
        ("a/gemma --language-model-only", "attn_logit_softcapping is 50.0"),
        ("a/pooled", "do_lower_case True (sentence_bert_config.json)"),
        ("a/tuned-ernie", "serve the -PT variant."),
    ],
)
def test_weights_that_could_not_be_loaded_are_not_fetched(hub, arguments, message):
    hub.release_weights.set()
    assert message in start_error("serve", *arguments.split(), env=hub.env)
    assert [file for file in hub.downloads if not file.endswith(".json")] == []


def test_a_hub_model_keeps_its_name_and_dummy_weights_fetch_none(hub):
    hub.release_weights.set()
    with serving("a/tiny", *TINY_FLAGS, "--tokenizer", "a/words", env=hub.env) as server:
        assert [model.id for model in server.client.models.list()] == ["a/tiny"]
    assert sorted(hub.downloads) == [
        "a/tiny/config.json",
        "a/words/additional_chat_templates/tool_use.jinja",
        "a/words/tokenizer.json",
        "a/words/tokenizer_config.json",
    ]


def test_a_download_shows_progress_and_a_cached_model_shows_none(hub, tmp_path):
    hub.release_weights.set()
    logs = []
    for _ in range(2):
        # The missing tokenizer ends each start just after the model has been fetched.
        with launched("serve", "a/tiny", "--tokenizer", tmp_path / "no", env=hub.env) as server:
            server.process.wait(60)
            logs.append(server.log())
    assert "Downloading the weights" in logs[0] and "100%" in logs[0]
    assert logs[1].splitlines() == [f"Error: The model folder {tmp_path}/no does not exist."]


def test_ctrl_c_ends_a_stalled_download_quietly(hub):
    with launched("serve", "a/tiny", env=hub.env) as server:
        wait_for(lambda: "a/tiny/model.safetensors" in hub.downloads, "the download to begin")
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 130
        assert "Traceback" not in server.log()
