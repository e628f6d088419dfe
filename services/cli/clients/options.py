"""Options of the commands that talk to a running server."""

from typing import Annotated

import typer

from sluice.shared.setting_types import one_or_several

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="SLUICE_URL", help="The server, with or without /v1.")]
ModelOption = Annotated[
    str | None,
    typer.Option(envvar="SLUICE_SERVED_MODEL_NAME", help="Default: the server's first model."),
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="SLUICE_API_KEY", help="Sent as a bearer token.")
]


def first(text: str | None) -> str | None:
    """Pick a key or a name from a variable that a server shares, which may list several."""
    return next(iter(one_or_several(text)), None)
