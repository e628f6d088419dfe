"""The entry point: run a command, and turn what a user can fix into one message."""

import codecs
import io
import os
import re
import sys
from pathlib import Path
from typing import Any

from sluice.services.cli.vllm_flags import adopt_api_key, translate
from sluice.shared.errors import SluiceError

OPTION_NAME = re.compile(r"^--[a-z0-9_-]+(?==|$)")


def main() -> None:
    try:
        # Imported here, so that Ctrl-C during the imports prints no traceback either.
        from typer.main import get_command

        from sluice.services.cli.commands import build_app
        from sluice.shared.telemetry.setup import hold_back_sdk

        hold_back_sdk()
        read_env_file()
        app, arguments = build_app(), with_hyphens(sys.argv[1:])
        if arguments[:1] == ["serve"]:
            arguments[1:] = translate(arguments[1:], serve_flags(get_command(app)))
            adopt_api_key()
        app(args=arguments, prog_name="sluice")
    except SluiceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def read_env_file() -> None:
    """SLUICE_ENV_FILE names a file of variables, such as secrets. Those that are set stay."""
    if not (path := os.environ.get("SLUICE_ENV_FILE")):
        return
    from dotenv import dotenv_values

    try:
        data = Path(path).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.StringIO(data.decode("utf-16" if wide else "utf-8-sig"), newline=None)
        for name, value in dotenv_values(stream=text, interpolate=False).items():
            if value and not os.environ.get(name):
                os.environ[name] = value
    except (OSError, ValueError) as error:
        raise SluiceError(f"Cannot read SLUICE_ENV_FILE, {path}: {error}") from error


def serve_flags(sluice: Any) -> dict[str, bool]:
    """Each flag of `sluice serve`, and whether it takes a value."""
    options = [p for p in sluice.commands["serve"].params if p.param_type_name == "option"]
    flags = {flag: not o.is_flag for o in options for flag in o.opts + o.secondary_opts}
    return flags | {"-h": False, "--help": False}


def with_hyphens(arguments: list[str]) -> list[str]:
    """Spell --max_model_len as --max-model-len, and leave values as they are."""
    return [OPTION_NAME.sub(lambda name: name[0].replace("_", "-"), word) for word in arguments]
