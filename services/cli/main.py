"""The entry point: run a command, and turn what a user can fix into one message."""

import logging
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from sluice.shared.errors import SluiceError
from sluice.shared.garbage import collect_rarely

if TYPE_CHECKING:
    from sluice.services.cli.command_line import Takes

log = logging.getLogger(__name__)

OPTION_NAME = re.compile(r"^--[a-z0-9_-]+(?==|$)")
SEVERAL_VALUES = ("--api-key", "--served-model-name", "--lora-modules", "--allowed-media-domains")


def main() -> None:
    collect_rarely()
    try:
        # Imported here, so that Ctrl-C during the imports prints no traceback either.
        from typer.main import get_command

        from sluice.services.cli.commands import SERVICES, build_app, known_variables
        from sluice.services.cli.environment import drop_service_link, read_env_file
        from sluice.shared.telemetry.setup import hold_back_sdk

        hold_back_sdk()
        app, arguments = build_app(), with_hyphens(sys.argv[1:])
        # A supervisor gives its child the final settings, which no file may change again.
        if not any(word.startswith("--error-fd=") for word in arguments):
            drop_service_link()
            read_env_file(known_variables())
            if arguments and arguments[0] in SERVICES:
                own = flags_of(get_command(app), arguments[0])
                arguments[1:] = _service_arguments(sys.argv[2:], own)
        app(args=arguments, prog_name="sluice")
    except SluiceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def flags_of(sluice: Any, service: str) -> dict[str, "Takes"]:
    """Each flag of a service's command, and what it takes."""
    options = [p for p in sluice.commands[service].params if p.param_type_name == "option"]
    flags: dict[str, Takes] = {o.opts[0]: "nothing" if o.is_flag else "one" for o in options}
    return flags | dict.fromkeys(SEVERAL_VALUES, "several")


def with_hyphens(arguments: list[str]) -> list[str]:
    """Spell --max_model_len as --max-model-len, and leave values as they are."""
    return [OPTION_NAME.sub(lambda name: name[0].replace("_", "-"), word) for word in arguments]


def _service_arguments(arguments: list[str], own: dict[str, "Takes"]) -> list[str]:
    """Apply --config and vLLM's flags and variables, and log what has no effect."""
    from sluice.services.cli.process_setup import configure_logging
    from sluice.services.cli.vllm_flags import translate
    from sluice.services.cli.vllm_variables import adopt_variables, check_other_variables

    if any(word in ("-h", "--help") or word.startswith("--help=") for word in arguments):
        return ["--help"]
    line = translate(arguments, own)
    os.environ.update(line.variables)
    adopt_variables()
    model = str(line.values.get("--model", os.environ.get("SLUICE_MODEL", "")))
    if notes := line.notes + check_other_variables(model):
        log_format = line.values.get("--log-format", os.environ.get("SLUICE_LOG_FORMAT"))
        configure_logging("supervisor", str(log_format))
        for note in notes:
            log.info("%s", note)
    return line.arguments
