"""The entry point: run a command, and turn what a user can fix into one message."""

import re
import sys

from sluice.shared.errors import SluiceError

OPTION_NAME = re.compile(r"^--[a-z0-9_-]+(?==|$)")


def main() -> None:
    try:
        # Imported here, so that Ctrl-C during the imports prints no traceback either.
        from sluice.services.cli.commands import build_app

        build_app()(args=with_hyphens(sys.argv[1:]), prog_name="sluice")
    except SluiceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def with_hyphens(arguments: list[str]) -> list[str]:
    """Spell --max_model_len as --max-model-len, and leave values as they are."""
    return [OPTION_NAME.sub(lambda name: name[0].replace("_", "-"), word) for word in arguments]
