"""A command line written for `vllm serve`."""

import os
from pathlib import Path

import pytest
from typer.main import get_command

from sluice.services.cli import vllm_flags
from sluice.services.cli.commands import build_app
from sluice.services.cli.main import serve_flags
from sluice.shared.errors import SluiceError
from tests.services.cli.support import error_of

OWN = serve_flags(get_command(build_app()))


def translate(line):
    return " ".join(vllm_flags.translate(line.split(), OWN))


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("m --port 1 --no-enforce-eager -h", "m --port 1 --no-enforce-eager -h"),
        ("--model m --generation-config=vllm", "m --generation-config none"),
        ("--served-model-name a m", "--served-model-name a m"),
        ("m --num-gpu-blocks-override 9", "m --num-device-blocks 9"),
        ("m --max-model-len 32K", "m --max-model-len 32768"),
        ("m --max-model-len 1.5k", "m --max-model-len 1500"),
        ("-pp 1 m --tokenizer-mode=auto --scheduling-policy priority", "m"),
        ("m --served-model-name --enable-lora", "m --served-model-name --enable-lora"),
    ],
)
def test_what_sluice_has_under_another_spelling_is_translated(line, result):
    assert translate(line) == result


def test_a_switch_for_what_is_always_on_is_dropped_with_a_note(capsys):
    line = "m --enable-auto-tool-choice --tool-call-parser hermes"
    assert translate(line) == "m --tool-call-parser hermes"
    assert "--enable-auto-tool-choice is not needed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pp 2", "--pipeline-parallel-size 2. A replica runs on one device"),
        ("m --lora-modules a=b", "--lora-modules. Merge the adapter"),
        ("m --mamba-backend x", "--mamba-backend. .*from-vllm.md"),
        ("m --max-model-le 5", "Did you mean --max-model-len"),
        ("m --served-model-name a b", "--served-model-name takes one value"),
        ("--api-key a b --model m", "--api-key takes one value"),
        ("m --max-logprobs", "--max-logprobs needs a value"),
    ],
)
def test_what_sluice_lacks_is_refused_with_advice(line, message):
    with pytest.raises(SluiceError, match=message):
        translate(line)


@pytest.mark.parametrize(("own", "used"), [("", "vllm's"), ("sluice's", "sluice's")])
def test_vllms_key_variable_guards_the_server_unless_sluice_has_its_own(monkeypatch, own, used):
    monkeypatch.setenv("VLLM_API_KEY", "vllm's")
    monkeypatch.setenv("SLUICE_API_KEY", own)
    vllm_flags.adopt_api_key()
    assert os.environ["SLUICE_API_KEY"] == used


def test_the_real_command_gives_one_message():
    assert "does not have --enable-lora" in error_of("serve", "unused", "--enable_lora")


def test_the_manual_lists_every_flag_that_is_translated_or_dropped():
    manual = (Path(__file__).parents[3] / "docs" / "from-vllm.md").read_text()
    flags = [*vllm_flags.RENAMED, *vllm_flags.NEEDLESS, *vllm_flags.NEUTRAL]
    assert [flag for flag in flags if f"`{flag}" not in manual] == []
