import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from sluice.services.cli.flags import as_variables, with_settings
from sluice.services.cli.main import with_hyphens
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.services.cli.support import sluice, start_error

FLAGS = [f"--{name.replace('_', '-')}" for name in Settings.model_fields if name != "model"]


@pytest.fixture
def parse(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLUICE_")]:
        monkeypatch.delenv(name)

    def parse(*arguments, **variables):
        seen = []
        app = typer.Typer()
        app.command()(with_settings(lambda settings: seen.append(settings)))
        CliRunner().invoke(app, with_hyphens(arguments), env=variables, catch_exceptions=False)
        return seen[0]

    return parse


def test_a_flag_beats_its_variable_which_beats_the_default(parse):
    settings = parse("m", "--block-size", "4", SLUICE_BLOCK_SIZE="8", SLUICE_MAX_NUM_SEQS="3")
    assert (settings.block_size, settings.max_num_seqs, settings.max_waiting) == (4, 3, 4096)


def test_a_switch_overrides_its_variable_in_both_directions(parse):
    off = {"SLUICE_ENABLE_PREFIX_CACHING": "0"}
    assert not parse("m", **off).enable_prefix_caching
    assert parse("m", "--enable-prefix-caching", **off).enable_prefix_caching
    assert not parse("m", "--no-enforce-eager", SLUICE_ENFORCE_EAGER="true").enforce_eager


def test_underscores_work_in_a_flag_and_stay_in_its_value(parse):
    settings = parse("my_model", "--served_model_name=a_b", "--no_enable_prefix_caching")
    assert (settings.model, settings.served_model_name) == ("my_model", "a_b")
    assert not settings.enable_prefix_caching


def test_the_model_can_come_from_a_variable(parse):
    assert parse(SLUICE_MODEL="from/variable").model == "from/variable"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "MODEL is missing"),
        (["m", "--port", "70000"], {}, "--port cannot be '70000'"),
        (["m", "--device", "tpu"], {"SLUICE_DEVICE": "cpu"}, "--device cannot be 'tpu'.*'cuda'"),
        (["m", "--drain-timeout", "nan"], {}, "--drain-timeout cannot be 'nan'"),
        (["m"], {"SLUICE_MAX_MODEL_LEN": "long"}, "SLUICE_MAX_MODEL_LEN cannot be 'long'"),
    ],
)
def test_a_bad_value_is_named_by_where_it_came_from(parse, arguments, variables, message):
    with pytest.raises(SluiceError, match=message):
        parse(*arguments, **variables)


def test_a_bad_value_gets_one_message_from_the_real_command():
    assert "--max-num-seqs" in start_error("serve", "unused", "--max_num_seqs=0")


def test_settings_reach_a_child_unchanged_whatever_it_inherits(parse):
    settings = parse(
        *("m", "--chat-template", "{{ a }}\n'é' ", "--data-dir", "/a b", "--enforce-eager"),
        *("--gpu-memory-utilization", "0.123456789", "--no-enable-prefix-caching"),
    )
    assert parse(**{"SLUICE_TOKENIZER": "stale"} | as_variables(settings)) == settings


def test_the_help_and_the_manual_list_every_flag():
    manual = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    words = sluice("serve", "--help").stdout.split()
    assert [flag for flag in FLAGS if flag not in words or f"`{flag}" not in manual] == []


def test_building_the_commands_loads_no_service_and_no_client_library():
    code = "import sys, sluice.services.cli.commands as c; c.build_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"paddle", "numpy", "fastapi", "aiohttp", "redis"}.isdisjoint(loaded)
