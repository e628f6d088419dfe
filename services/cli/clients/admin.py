"""`sluice admin`: a command for each admin route. Each prints the server's reply as JSON."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from sluice.services.cli.clients.options import DEFAULT_URL, Url

STILL_APPLYING = 3  # the exit status after a 202

AdminKey = Annotated[
    str | None, typer.Option(envvar="SLUICE_ADMIN_KEY", help="Sent as a bearer token.")
]
TimeoutOption = Annotated[
    float | None, typer.Option(envvar="SLUICE_TIMEOUT", help="Seconds. Default: the server's.")
]
ModeOption = Annotated[
    str | None, typer.Option(metavar="keep|wait|abort", help="What becomes of running requests.")
]
Tags = Annotated[str | None, typer.Option(help="weights or kv_cache. Default: both.")]
Key = Annotated[str | None, typer.Option(help="A key's name or id. Default: all.")]
Limit = Annotated[int, typer.Option(help="How many to list.")]


def admin_commands() -> typer.Typer:
    app = typer.Typer(help="Control a running server.", no_args_is_help=True, rich_markup_mode=None)
    for command in COMMANDS:
        app.command()(command)
    return app


def status(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Show the control state, the gate and every replica."""
    _call(url, admin_key, "status")


def clear(
    tiers: Annotated[
        str | None, typer.Option(help="Any of device,host,store. Default: all.")
    ] = None,
    resume: Annotated[bool, typer.Option(help="Let transfers run again afterwards.")] = True,
    timeout: TimeoutOption = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Drop tiers of the cache."""
    body = {"tiers": _split(tiers), "resume": resume, "timeout": timeout}
    _call(url, admin_key, "cache/clear", body)


def resume_transfers(
    timeout: TimeoutOption = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """Open the gate that `clear --no-resume` left shut."""
    _call(url, admin_key, "cache/resume", {"timeout": timeout})


def pause(
    mode: ModeOption = None,
    timeout: TimeoutOption = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Stop generating. By default, requests are kept."""
    _call(url, admin_key, "pause", {"mode": mode, "timeout": timeout})


def resume(
    timeout: TimeoutOption = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """Go on generating."""
    _call(url, admin_key, "resume", {"timeout": timeout})


def weights(
    model: Annotated[str, typer.Argument(help="A folder on the server's machine, or a hub name.")],
    version: Annotated[str | None, typer.Option(help="Default: the weights' digest.")] = None,
    timeout: TimeoutOption = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Update the weights from a checkpoint."""
    if model and Path(model).is_dir():  # the server has another working directory
        model = str(Path(model).absolute())
    _call(url, admin_key, "weights", {"model": model, "version": version, "timeout": timeout})


def sleep(
    level: Annotated[int, typer.Option(help="1 keeps the weights in host memory, 2 on disk.")] = 1,
    mode: ModeOption = None,
    tags: Tags = None,
    timeout: TimeoutOption = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Give device memory back. By default, requests are aborted."""
    body = {"level": level, "mode": mode, "tags": _split(tags), "timeout": timeout}
    _call(url, admin_key, "sleep", body)


def wake(
    tags: Tags = None,
    timeout: TimeoutOption = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Take device memory again."""
    _call(url, admin_key, "wake", {"tags": _split(tags), "timeout": timeout})


def abort(
    request_ids: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    timeout: TimeoutOption = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """End requests with their partial output."""
    _call(url, admin_key, "abort", {"request_ids": request_ids or None, "timeout": timeout})


def operations(
    id: Annotated[str | None, typer.Argument(help="Default: list the newest.")] = None,
    limit: Limit = 20,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show the log of operations, or one of them."""
    _call(url, admin_key, f"operations/{quote(id, safe='')}" if id else f"operations?{limit=}")


def requests(
    id: Annotated[str | None, typer.Argument(help="A reply's id, or a request_id.")] = None,
    key: Key = None,
    slow: Annotated[float | None, typer.Option(help="Only those of this many seconds.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only errors and refusals.")] = False,
    limit: Limit = 20,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show recent requests, and where their time went."""
    query = _query(id=id, key=key, slow=slow, failed=failed or None, limit=limit)
    _call(url, admin_key, f"requests?{query}")


def events(
    kind: Annotated[str | None, typer.Option(help="Such as death,restart. Default: all.")] = None,
    limit: Limit = 20,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show deaths, restarts, failovers, outages of Redis and operations."""
    _call(url, admin_key, f"events?{_query(kind=kind, limit=limit)}")


def usage(
    key: Key = None,
    since: Annotated[str | None, typer.Option(help="The first day, as 2026-01-05.")] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show what each key has used, by day."""
    _call(url, admin_key, f"usage?{_query(key=key, since=since)}")


COMMANDS: list[Callable[..., None]] = [
    status,
    clear,
    resume_transfers,
    pause,
    resume,
    weights,
    sleep,
    wake,
    abort,
    operations,
    requests,
    events,
    usage,
]


def _query(**parameters: object) -> str:
    return urlencode({name: value for name, value in parameters.items() if value is not None})


def _split(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",")]


def _call(url: str, key: str | None, path: str, body: dict[str, Any] | None = None) -> None:
    """Call an admin route and print its reply. A null in the body is the server's default."""
    import asyncio

    from sluice.services.cli.clients.client import Server

    code, reply = asyncio.run(Server.at(url, key).call(f"/admin/{path}", body))
    print(json.dumps(reply, indent=2))
    if code == 202:
        raise typer.Exit(STILL_APPLYING)
