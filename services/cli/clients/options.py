"""Options of the commands that talk to a running server."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="SLUICE_URL", help="The server, with or without /v1.")]
ModelOption = Annotated[
    str | None,
    typer.Option(envvar="SLUICE_SERVED_MODEL_NAME", help="Default: the server's first model."),
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="SLUICE_API_KEY", help="Sent as a bearer token.")
]
