"""A command line written for `vllm serve`, up to the settings that a server would start with."""

import logging
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sluice.services.cli import commands, main, process_setup, vllm_flags, vllm_table
from sluice.services.cli.serve import single_service, supervisor
from sluice.shared.settings import Settings
from tests.services.cli.support import error_of


@pytest.fixture
def start(monkeypatch, tmp_path, caplog):
    """Gives the settings that differ from the defaults, or else the error."""
    caplog.set_level(logging.INFO)
    monkeypatch.chdir(tmp_path)
    for module in (process_setup, commands):
        monkeypatch.setattr(module, "configure_logging", lambda *_: None)

    def start(line, command="serve", **variables):
        started = []
        start.variables = {"XDG_DATA_HOME": str(tmp_path)} | variables
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(os, "environ", start.variables)
            patch.setattr(sys, "argv", ["sluice", command, *shlex.split(line)])
            patch.setattr(supervisor, "serve_mesh", lambda settings: started.append(settings) or 0)
            patch.setattr(single_service, "run_gateway", lambda first, *_: started.append(first))
            main.main()
        if not started:
            return ended.value.code
        start.settings, fields = started[0], Settings.model_fields
        changed = {name: value for name, value in started[0] if value != fields[name].default}
        return {name: value for name, value in changed.items() if (name, value) != ("model", "m")}

    return start


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("--model=m --generation-config=vllm", {"generation_config": "none"}),
        ("m --num_gpu_blocks_override 9 -asc=2", {"num_device_blocks": 9, "api_server_count": 2}),
        ("m --tensor-parallel 2 -dp 3", {"tensor_parallel_size": 2, "replicas": 3}),
        ("m --max-model-len 32K", {"max_model_len": 32768}),
        ("m --max-num-batched-tokens 32.3k", {"max_num_batched_tokens": 32300}),
        ("m --max-model-len auto", {"max_model_len": -1}),
        ("--max-model-len -1 m", {"max_model_len": -1}),
        (
            "-pp 1 m --tokenizer-mode=auto --no-headless --nnodes 1 -q None --hf-token",
            {},
        ),
        ("m --enable-prefix-caching=False", {"enable_prefix_caching": False}),
        ("m --no_enable_prefix_caching --port 1 --port 8000", {"enable_prefix_caching": False}),
        ("--api-key --a_b m", {"api_key": "--a_b"}),
        ("m --revision v1 --tokenizer-revision v1", {"revision": "v1"}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (
            """m --rope-theta 1e6 --hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d=False """
            "--hf-overrides.e+ x,y --hf-overrides.f 1.x",
            {
                "hf_overrides": {"a": {"b": 1, "c_d": False}, "rope_theta": 1e6}
                | {"e": ["x", "y"], "f": "1.x"}
            },
        ),
        (
            "m -sc.method ngram --spec-tokens 3",
            {"speculative_config": '{"method": "ngram", "num_speculative_tokens": 3}'},
        ),
    ],
)
def test_vllms_spellings_give_the_same_settings_with_no_note(start, caplog, line, changed):
    assert (start(line), caplog.messages) == (changed, [])


@pytest.mark.parametrize(
    ("line", "variables", "keys", "names"),
    [
        ("m --api-key a b --served-model-name x y", {}, ("a", "b"), ("x", "y")),
        ("--api-key a b --model m", {}, ("a", "b"), ("m",)),
        ("--api-key a m", {}, ("a",), ("m",)),
        ("--served-model-name x y m --api-key 'a, b'", {}, ("a, b",), ("x", "y")),
        ("m", {"SLUICE_API_KEY": "a,b c"}, ("a,b c",), ("m",)),
        ("m", {"SLUICE_API_KEY": '["a", "b,c"]', "VLLM_API_KEY": "v"}, ("a", "b,c"), ("m",)),
        ("m", {"VLLM_API_KEY": "v"}, ("v",), ("m",)),
    ],
)
def test_keys_and_names_may_be_several_and_one_stays_one(start, line, variables, keys, names):
    assert "model" not in start(line, **variables)
    assert (start.settings.api_keys, start.settings.model_names) == (keys, names)


@pytest.mark.parametrize(
    ("flags", "changed", "note"),
    [
        ("--enable-auto-tool-choice", {}, "--enable-auto-tool-choice has no effect: tool calls"),
        ("--no-async-scheduling", {}, "--no-async-scheduling has no effect"),
        ("-O3", {}, "--optimization-level has no effect"),
        ("-cc.mode=3 -cc.pass_config.fuse true", {}, "--compilation-config has no effect"),
        ("--cudagraph-capture-sizes 1 2 4", {}, "it tunes vLLM's kernels"),
        ("""-sc '{"method": "ernie_mtp"}'""", {}, "does not draft by ernie_mtp"),
        ("--speculative-model a/b --num-speculative-tokens 5", {}, "not draft by draft_model"),
        (
            "-sc.method suffix -sc.suffix_decoding_max_spec_factor 2",
            {"speculative_config": '{"method": "suffix"}'},
            "max_spec_factor has no effect",
        ),
        ("-sc.method mtp -sc.model org/assistant", {}, "a head for mtp in another folder"),
        (
            "-sc.method mtp -sc.model m -sc.moe_backend triton -sc.rejection_sample_method block",
            {"speculative_config": '{"method": "mtp"}'},
            "moe_backend, rejection_sample_method, model has no effect",
        ),
        ("--load-format runai_streamer", {}, "is taken as auto"),
        ("-q awq_marlin", {}, "a checkpoint's own config says how"),
        ("-q fp8_per_block", {"quantization": "fp8"}, "fp8_per_block is taken as fp8"),
        ("-ep -tp 2", {"tensor_parallel_size": 2}, "a slice of every expert"),
        ("-ep -tp 2 -dp 4", {"tensor_parallel_size": 8}, "--tensor-parallel-size of 8"),
        ("-pp 3 -tp 2", {"tensor_parallel_size": 6}, "-parallel-size is taken as further ranks"),
        (
            "--kv-transfer-config.kv_connector LMCache --kv-transfer-config.kv_role kv_both",
            {},
            "--swap-space and --kv-store",
        ),
        ("--weight-transfer-config.backend nccl", {}, "pushed weights need no switch"),
        ("--seed 1 -asc 2", {"api_server_count": 2}, "--seed has no effect"),
        ("--max-num-seqs 10240", {"max_num_seqs": 4096}, "10240 is taken as 4096"),
    ],
)
def test_what_only_tunes_vllm_is_accepted_with_one_line(start, caplog, flags, changed, note):
    assert start(f"{flags} m") == changed
    [line] = caplog.messages
    assert note in line


def test_only_the_one_gateway_of_a_serve_has_the_seed(start):
    assert start("m --seed 0") == {"seed": 0}
    assert start("m --seed 0", "gateway") == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pp 2 --nnodes 2", "--nnodes 2. A replica runs on"),
        ("m --default-mm-loras {}", "--default-mm-loras. Merge the adapter"),
        ("m -q gguf", "--quantization gguf. There is --quantization fp8"),
        ("m --load-format gguf", "--load-format gguf. Save the model as safetensors"),
        ("m --middleware my.Auth", "--middleware. Sluice loads no plugin"),
        ("m --uds /a", "--uds. Sluice serves HTTP on --host"),
        ("m -dp 4 -dpl 2", "--data-parallel-size-local. A replica runs on"),
        ("m --tokenizer-revision v1", "--tokenizer-revision. Download it"),
        ("m --kv-transfer-config.kv_connector NixlConnector", "use --prefill-replicas"),
        ("m --structured-outputs-config.enable_in_reasoning true", ".enable_in_reasoning. A gram"),
        ("m -sc.method ngrm --spec-tokens 2", "asks for drafts by 'ngrm'"),
        ("m -sc.method eagle -sc.rejection_sample_method fly", "rejection_sample_method fly. Le"),
        ("m --enable-lora --lora-target-modules o_proj", "--lora-target-modules. Every module"),
        ("m --api-kye=secret", "not have --api-kye. Did you mean --api-key?"),
        ("m --max-num 5", "Did you mean --max-num-"),
        ("m --max-logprobs", "--max-logprobs needs a value"),
        ("m --max-logprobs 129", "--max-logprobs 129. A request may ask for up to"),
        ("m --weight-transfer-config.backend sparse_nccl", "the backend sparse_nccl. Use nccl"),
        ("m --max-model-len 0", "--max-model-len cannot be '0'"),
        ("m --enforce-eager=maybe", "--enforce-eager is a switch"),
        ("m --hf-overrides {a:1}", "--hf-overrides cannot be '{a:1}'"),
        ("m --admin-key a secret", "MODEL is given twice"),
        ("--api-key a secret --served-model-name b c", "Give MODEL first"),
        ("m --api-key a '' ", "--api-key must be printable"),
        ("m --api-key []", "--api-key is an empty list"),
        ("m --api-key a secret --admin-key secret", "must differ"),
        ("m --ssl-keyfile k.pem", "TLS needs a certificate"),
        ("m --allowed-origins example.com", "--allowed-origins cannot be"),
    ],
)
def test_what_sluice_lacks_is_refused_with_advice(start, line, message):
    assert message in (error := start(line)) and "secret" not in error


def test_a_key_is_never_taken_for_the_model_that_a_variable_names(start):
    assert "Give MODEL first" in start("--api-key a b", SLUICE_MODEL="m")


def test_the_hubs_flags_become_its_variables_before_its_client_reads_them(start, tmp_path):
    assert start("m --download-dir /d --hf-token t") == {}
    assert (start.variables["HF_HUB_CACHE"], start.variables["HF_TOKEN"]) == ("/d", "t")
    code = "import sys, sluice.services.cli.config_file, sluice.services.cli.commands as c"
    code += "; c.build_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "huggingface_hub.constants" not in loaded


def test_vllms_variables_are_taken_refused_or_named(start, caplog, tmp_path):
    others = {"VLLM_USE_V1": "1", "VLLM_SERVICE_HOST": "10.0.0.1", "VLLM_USE_MODELSCOPE": "False"}
    assert start("m", VLLM_BATCH_INVARIANT="1", **others) == {"deterministic": True}
    [line] = caplog.messages
    assert line.endswith("have no effect: VLLM_USE_MODELSCOPE, VLLM_USE_V1.")
    assert "not follow VLLM_USE_MODELSCOPE" in start("m", VLLM_USE_MODELSCOPE="True")
    (tmp_path / "m").mkdir()
    assert start("m", VLLM_USE_MODELSCOPE="True") == {}


def test_the_variables_of_a_kubernetes_service_are_ignored_with_one_warning(start, capsys):
    link = "tcp://10.0.0.1:80"
    variables = dict.fromkeys(["SLUICE_PORT", "SLUICE_PORT_80_TCP", "SLUICE_REDIS_PORT"], link)
    variables |= {"SLUICE_SERVICE_HOST": "10.0.0.1", "SLUICE_SERVICE_PORT_HTTP": "80"}
    assert start("m", **variables) == {}
    [warning] = capsys.readouterr().err.splitlines()
    assert "SLUICE_PORT=tcp://10.0.0.1:80 comes from a Kubernetes Service" in warning
    Path("env").write_text("SLUICE_PORT=81")
    assert start("m", SLUICE_ENV_FILE="env", **variables) == {"port": 81}
    assert "SLUICE_PORT cannot be" in start("m", SLUICE_PORT="eighty")


CONFIG = """\
# Served in staging
model: m
<<: {port: 1, max-num-seqs: 3}
port: 9000  # the proxy's
api_key: [0123, "b: é"]
served-model-name: 3.10
enable-prefix-caching: no
no-enforce-eager: false
headless: false
tokenizer:
allowed-hosts:
  - a.example
  - b.example
allowed-origins: [https://a.example]
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4.0}
default-chat-template-kwargs: '{"enable_thinking": false}'
override-generation-config.top_k: 5
"""
FROM_CONFIG = {
    "port": 9000,
    "max_num_seqs": 3,
    "api_key": '["0123", "b: \\u00e9"]',
    "served_model_name": "3.10",
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "allowed_hosts": "a.example,b.example",
    "allowed_origins": ("https://a.example",),
    "hf_overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    "default_chat_template_kwargs": {"enable_thinking": False},
    "override_generation_config": {"top_k": 5},
}


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        f"---\n{CONFIG}---\n".encode("utf-16"),
    ],
    ids=["plain", "Notepad", "PowerShell"],
)
def test_a_config_file_gives_flags_however_it_was_saved(start, content):
    Path("c.yaml").write_bytes(content)
    assert start("--config c.yaml") == FROM_CONFIG


def test_a_flag_beats_the_config_file_which_beats_a_variable(start):
    Path("c.yaml").write_text("model: other\nport: 1\nblock-size: 2\nenforce-eager: true")
    variables = {"SLUICE_CONFIG": "c.yaml", "SLUICE_BLOCK_SIZE": "4", "SLUICE_MAX_WAITING": "5"}
    changed = start("m --port 3 --no-enforce-eager", **variables)
    assert changed == {"port": 3, "block_size": 2, "max_waiting": 5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "one YAML document"),
        ("api-key=secret", "one YAML document"),
        ("port: 1\n---\napi-key: secret", "one YAML document"),
        ("port: 1\n\tapi-key: secret", "line 2: It is not YAML"),
        ("port: 1\napi-key:secret\nhost: a", "It is not YAML"),
        ("port: 1\napikey: secret", "line 2: Sluice does not have --apikey. Did you mean"),
        ("api-key:\nport: 1", "line 1: --api-key is empty"),
        ("api-key: ${KEY}", "values are not expanded"),
        ("api-key:\n  name: secret", "line 1: --api-key takes"),
        ("api-key: a\napi_key: secret", "line 2: --api-key is set twice"),
        ("enforce-eager: 2", "line 1: --enforce-eager is a switch"),
        ("config: c.yaml", "cannot name another"),
        ("hf-overrides: {a: !!python/name:os.getcwd ''}", "It is not YAML"),
    ],
)
def test_a_mistake_in_a_config_file_is_named_by_its_line(start, content, message):
    Path("c.yaml").write_text(content)
    assert message in (error := start("m --config c.yaml")) and "secret" not in error


def test_a_config_file_that_is_lost_stops_the_start(start):
    assert "has no c.yaml" in start("m --config=c.yaml")
    assert "--config is empty" in start("m --config ''")
    assert "SLUICE_CONFIG is set, but empty" in start("m", SLUICE_CONFIG="")
    assert "If it means SLUICE_CONFIG" in start("m", SLUICE_CONFIG_FILE="c.yaml")


def test_the_real_command_gives_one_message():
    assert "does not have --headless" in error_of("serve", "unused", "--headless")


def test_no_flag_of_sluices_own_is_dropped_or_refused():
    own = {f"--{name.replace('_', '-')}" for name in Settings.model_fields}
    assert own.isdisjoint({*vllm_flags.VLLM_FLAGS, *vllm_table.RENAMED})


def test_the_manual_covers_every_flag_that_is_renamed_or_refused():
    manual = (Path(__file__).parents[3] / "docs" / "from-vllm.md").read_text()
    named = re.compile("|".join(re.findall(r"`(--[\w*-]+)", manual)).replace("*", ".*"))
    flags = [*vllm_table.RENAMED, *vllm_flags.LACKING]
    assert [flag for flag in flags if not named.fullmatch(flag)] == []
