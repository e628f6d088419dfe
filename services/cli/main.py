"""The entry point: run a command, and turn what a user can fix into one message."""

import re
import sys
from typing import Any

from sluice.services.cli.vllm_flags import adopt_api_key, translate
from sluice.shared.errors import SluiceError

OPTION_NAME = re.compile(r"^--[a-z0-9_-]+(?==|$)")


def main() -> None:
    try:
        # Imported here, so that Ctrl-C during the imports prints no traceback either.
        from typer.main import get_command

        from sluice.services.cli.commands import build_app, known_variables
        from sluice.services.cli.environment import read_env_file
        from sluice.shared.telemetry.setup import hold_back_sdk

        hold_back_sdk()
        read_env_file(known_variables())
        app, arguments = build_app(), with_hyphens(sys.argv[1:])
        if arguments[:1] == ["serve"]:
            arguments[1:] = translate(arguments[1:], serve_flags(get_command(app)))
        if arguments[:1] in (["serve"], ["gateway"]):
            adopt_api_key()
        app(args=arguments, prog_name="sluice")
    except SluiceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def serve_flags(sluice: Any) -> dict[str, bool]:
    """Each flag of `sluice serve`, and whether it takes a value."""
    options = [p for p in sluice.commands["serve"].params if p.param_type_name == "option"]
    flags = {flag: not o.is_flag for o in options for flag in o.opts + o.secondary_opts}
    return flags | {"-h": False, "--help": False}


def with_hyphens(arguments: list[str]) -> list[str]:
    """Spell --max_model_len as --max-model-len, and leave values as they are."""
    return [OPTION_NAME.sub(lambda name: name[0].replace("_", "-"), word) for word in arguments]
