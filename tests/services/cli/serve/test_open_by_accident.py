"""No typo, empty variable or new port starts a server that is more open than was meant."""

import os
import sys

import pytest
from typer.main import get_command

from sluice.services.cli import commands, main
from sluice.services.cli.serve import supervisor
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.shared.settings import Settings


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs the command up to where it would serve. Gives its settings, or else its error."""

    def start(*flags, command="serve", **variables):
        started = []
        own = {"XDG_DATA_HOME": tmp_path, "SLUICE_API_SERVER_COUNT": 2} | variables
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(os, "environ", {name: str(value) for name, value in own.items()})
            patch.setattr(sys, "argv", ["sluice", command, *map(str, flags)])
            for name in ("serve_mesh", "serve_gateways"):
                patch.setattr(supervisor, name, lambda settings: started.append(settings) or 0)
            main.main()
        return started[0] if started else ended.value.code

    return start


@pytest.fixture
def with_file(start, tmp_path):
    def with_file(content, **variables):
        file = tmp_path / "env"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return start("m", SLUICE_ENV_FILE=file, **variables)

    return with_file


@pytest.mark.parametrize(
    "line",
    [
        "SLUICE_API_KEY: abc123",
        "SLUICE_API_KEY:abc123==",
        "SLUICE_API_KEY abc123",
        "abc123",
        'SLUICE_API_KEY="abc123',
        "set SLUICE_API_KEY=abc123",
        '$env:SLUICE_API_KEY="abc123"',
        "- SLUICE_API_KEY=abc123",
        "SLUICE-API-KEY=abc123",
        "SLUICE_APIKEY=abc123",
        "SLUCE_ADMIN_KEY=abc123",
        "API_KEY=abc123",
        "APIKEY=abc123",
        "VLLM_APIKEY=abc123",
        "SLIUCE_APIKEY=abc123",
        "SLUICE_MAX_MODEL_LENGTH=5",
        "SLUICE_API_KEY=",
        "SLUICE_ADMIN_KEY= # abc123",
        "SLUICE_DATABASE_URL=''",
        "SLUICE_API_KEY=${abc123}",
        "HF_TOKEN=xSLUICE_API_KEY=abc123",
        "SLUICE_API_KEY=abc123".encode("utf-16-le").decode(),  # appended by PowerShell
    ],
)
def test_a_bad_line_of_the_env_file_is_named_and_not_quoted(with_file, tmp_path, line):
    error = with_file(f"# Secrets\r\nSLUICE_PORT=8001\r\n\r\n{line}\r\n")
    assert f"{tmp_path / 'env'}, line 4: " in error and "abc123" not in error


def test_an_env_file_that_was_left_empty_is_refused(with_file):
    assert "is empty" in with_file("\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ordinary_env_file_gives_its_keys(with_file, encoding):
    text = (
        "export SLUICE_API_KEY = 'a b#c'  # ours\r\n\r\nHF_TOKEN=x\r\nOPENAI_API_KEY=y\r\n"
        "SLUICE_TOKENIZER=\r\nSLUICE_URL=localhost\r\nSLUICE_ADMIN_KEY=\r\n  \r\n"
    )
    settings = with_file(text.encode(encoding), SLUICE_ADMIN_KEY="root")
    assert (settings.api_key, settings.admin_key) == ("a b#c", "root")


@pytest.mark.parametrize("command", ["serve", "gateway"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLUICE_API_KEY", ""),
        ("SLUICE_ADMIN_KEY", ""),
        ("VLLM_API_KEY", ""),
        ("SLUICE_ENV_FILE", ""),
        ("SLUICE_DATABASE_URL", ""),
        ("SLUICE_ALLOWED_WEIGHT_SOURCES", ""),
        ("SLUICE_API_KEYS", "abc123"),
        ("SLUICE_API_KEY_FILE", "/run/secrets/key"),
        ("SLUICE_AUTH_TOKEN", "abc123"),
        ("SLIUCE_API_KEY", "abc123"),
        ("SLUICE_ENVFILE", "/secrets/env"),
        ("SLUICE_DATADIR", "/data"),
        ("VLLM_APIKEY", "abc123"),
        ("VLLM_API_KEYS", "abc123"),
        ("SLUICE_DB_URL", "sqlite:///keys.db"),
        ("SLUICE_DATA_FOLDER", "/data"),
        ("SLUICE_ENV", "/secrets/env"),
    ],
)
def test_an_empty_or_misspelt_restriction_stops_the_start(start, command, name, value):
    error = start("m", command=command, **{name: value})
    assert isinstance(error, str) and name in error and "abc123" not in error


@pytest.mark.parametrize("flag", ["--database-url", "--data-dir", "--allowed-weight-sources"])
def test_an_empty_flag_lifts_no_restriction(start, flag):
    assert f"{flag} cannot be ''" in start("m", flag, "")


def test_variables_that_open_nothing_do_not_stop_the_start(start, capsys):
    others = {"SLUICE_DATABASE_PORT": "tcp://10.0.0.1:5432", "SLACK_API_KEY": "x"}
    assert start("m", SLUICE_TOKENIZER="", SLUICE_MAX_NUM_SEQ="3", **others).api_key is None
    assert capsys.readouterr().err == (
        "Warning: Sluice does not read SLUICE_MAX_NUM_SEQ. Did you mean SLUICE_MAX_NUM_SEQS?\n"
    )
    assert start("m", "--api-key", "k", SLUICE_API_KEY="", SLUICE_KEY="x").api_key == "k"
    assert start("m", command="gateway", VLLM_API_KEY="k").api_key == "k"


def test_every_variable_of_every_command_is_known():
    def variables(command):
        yield from (parameter.envvar for parameter in command.params if parameter.envvar)
        for inner in getattr(command, "commands", {}).values():
            yield from variables(inner)

    assert set(variables(get_command(commands.build_app()))) <= commands.known_variables()


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_new_port_does_not_leave_the_keys_behind(start, tmp_path, forgotten):
    folder = tmp_path / "sluice" / "8000"
    assert start("m", "--port", 8001).port == 8001
    keys = KeyStore(open_database(Settings(model="unused", data_dir=folder)))
    keys.create("alice")
    if forgotten:
        keys.forget(keys.revoke("alice").id)
    for flags in ([], ["--admin-key", "root"]):
        assert f"--data-dir {folder}" in start("m", "--port", 8001, *flags)
    assert "keys open --port 8001" in start("m", "--port", 8001, command="gateway")
    for flags in (["--data-dir", folder], ["--api-key", "k"]):
        assert start("m", "--port", 8001, *flags).port == 8001
    assert start("m").port == 8000
    assert start("open", "--port", 8001, command="keys") == 0
    assert start("m", "--port", 8001).port == 8001
    assert "--data-dir" in start("m", "--port", 8002)


@pytest.mark.parametrize(
    "typo", ["srv/dtaa", "srv/Data", "srv/data ", "svr/data", "svr/dat", "srv", "srv/data/8000"]
)
def test_a_mistyped_data_folder_does_not_leave_the_keys_behind(start, tmp_path, typo):
    right, wrong = tmp_path / "srv/data", tmp_path / typo
    KeyStore(open_database(Settings(model="unused", data_dir=right))).create("alice")
    assert str(right) in start("m", "--data-dir", wrong)
    assert str(right) in start("m", command="gateway", SLUICE_DATA_DIR=wrong)
    assert str(right) in start("m", "--database-url", f"sqlite:///{wrong}/sluice.db")
    assert not (wrong / "sluice.db").exists()
    assert start("m", "--data-dir", wrong, "--api-key", "k").data_dir == wrong
    assert start("open", "--data-dir", wrong, command="keys") == 0
    assert start("m", "--data-dir", wrong).data_dir == wrong


def test_a_new_data_folder_starts_unless_it_resembles_one_with_keys(start, tmp_path):
    KeyStore(open_database(Settings(model="unused", data_dir=tmp_path / "data0"))).create("alice")
    open_database(Settings(model="unused", data_dir=tmp_path / "keyless0"))
    (tmp_path / "data1").mkdir()  # so it was meant
    for name in ("data0", "data1", "keyless1", "other/deep"):
        assert start("m", "--data-dir", tmp_path / name).data_dir == tmp_path / name
    url = f"sqlite:///{tmp_path}/data0/sluice.bd"
    assert "data0/sluice.db" in start("m", "--database-url", url)
