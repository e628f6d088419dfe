"""`sluice keys`: API keys and their usage. It works on the database, so no server need run."""

import contextlib
import csv
import datetime
import io
import json
import sys
import time
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sluice.services.cli.flags import read_settings
from sluice.shared.errors import SluiceError

if TYPE_CHECKING:
    from sqlalchemy import Engine

KEY_COLUMNS = ("name", "id", "requests_per_minute", "tokens_per_minute", "created", "revoked")


class Format(StrEnum):
    """How a table of keys or usage is printed."""

    table = "table"
    csv = "csv"
    json = "json"


DatabaseUrl = Annotated[str | None, typer.Option(help="The server's, if it has one.")]
DataDir = Annotated[str | None, typer.Option(metavar="PATH", help="The server's, if it has one.")]
Port = Annotated[
    str | None,
    typer.Option(metavar="INTEGER", help="The server's, which names its default data folder."),
]
Which = Annotated[str, typer.Argument(metavar="KEY", help="Its name, its id or its secret.")]
Limit = Annotated[int | None, typer.Option(min=1, max=10**9, help="Default: no limit.")]
Day = Annotated[
    datetime.datetime | None,
    typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="Included; in UTC."),
]
FormatOption = Annotated[Format, typer.Option("--format")]


def key_commands() -> typer.Typer:
    text = "Manage API keys, and show their usage."
    app = typer.Typer(help=text, no_args_is_help=True, rich_markup_mode=None)
    app.command()(create)
    app.command("list")(list_keys)
    for command in (revoke, forget, usage):
        app.command()(command)
    app.command("open")(open_server)
    return app


def create(
    name: Annotated[str, typer.Argument(help="What to call it in lists and in the usage.")],
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    database_url: DatabaseUrl = None,
    data_dir: DataDir = None,
    port: Port = None,
) -> None:
    """Make a key and print its secret, which is never shown again."""
    from sluice.services.gateway.db.engine import name_of
    from sluice.services.gateway.tenants.key_store import KeyStore

    with _database(database_url, data_dir, port, may_create=True) as engine:
        store = KeyStore(engine)
        key, secret = store.create(name, requests_per_minute, tokens_per_minute)
        print(secret)
        _say(f"Made {key.name!r} ({key.id}) in {name_of(engine.url)}.")
        if len(store.all()) == 1:
            _say("Servers on this database now need a key, and their admin routes --admin-key.")


def list_keys(
    output: FormatOption = Format.table,
    database_url: DatabaseUrl = None,
    data_dir: DataDir = None,
    port: Port = None,
) -> None:
    """Show every key, without its secret."""
    from sluice.services.gateway.tenants.key_store import KeyStore

    with _database(database_url, data_dir, port) as engine:
        keys = KeyStore(engine).all()
    rows = []
    for key in keys:
        limits = key.requests_per_minute, key.tokens_per_minute
        values = key.name, key.id, *limits, _moment(key.created_at), _moment(key.revoked_at)
        rows.append(dict(zip(KEY_COLUMNS, values, strict=True)))
    _print(KEY_COLUMNS, rows, output)


def revoke(
    which: Which, database_url: DatabaseUrl = None, data_dir: DataDir = None, port: Port = None
) -> None:
    """Stop a key from working, and cancel its batches."""
    from sluice.services.gateway.tenants.key_store import KeyStore

    with _database(database_url, data_dir, port) as engine:
        key = KeyStore(engine).revoke(which)
    _say(f"Revoked {key.name!r} ({key.id}).")


def forget(
    which: Which, database_url: DatabaseUrl = None, data_dir: DataDir = None, port: Port = None
) -> None:
    """Delete a revoked key and its files. Its usage stays, under its id."""
    from sluice.services.gateway.tenants.key_store import KeyStore

    with _database(database_url, data_dir, port) as engine:
        store = KeyStore(engine)
        key = store.forget(which)
        _say(f"Forgot {key.name!r} ({key.id}).")
        if not store.all():
            _say("No key is left, and callers still need one. `sluice keys open` lets anyone in.")


def open_server(
    database_url: DatabaseUrl = None, data_dir: DataDir = None, port: Port = None
) -> None:
    """Let callers in with no key, once every key is forgotten."""
    from sluice.services.gateway.db.engine import name_of
    from sluice.services.gateway.tenants.key_store import KeyStore

    with _database(database_url, data_dir, port, may_create=True) as engine:
        KeyStore(engine).open()
        _say(f"A server on {name_of(engine.url)} without --api-key now answers anyone.")


def usage(
    key: Annotated[str | None, typer.Option(help="A name or an id. Default: all.")] = None,
    since: Day = None,
    until: Day = None,
    output: FormatOption = Format.table,
    database_url: DatabaseUrl = None,
    data_dir: DataDir = None,
    port: Port = None,
) -> None:
    """Show requests and tokens by day and key."""
    from sluice.services.gateway.tenants.callers import BUILT_IN
    from sluice.services.gateway.tenants.key_store import KeyStore
    from sluice.services.gateway.tenants.usage import REPORT_COLUMNS, report

    if since and until and since > until:
        raise SluiceError("--since is later than --until.")
    with _database(database_url, data_dir, port) as engine:
        known = {*BUILT_IN, *(word for k in KeyStore(engine).all() for word in (k.name, k.id))}
        if key is not None and key not in known and not (key.isprintable() and report(engine, key)):
            raise SluiceError(f"There is no key {key!r}. `sluice keys list` shows them.")
        rows = report(engine, key, since and since.date(), until and until.date())
    _print(REPORT_COLUMNS, rows, output)


@contextlib.contextmanager
def _database(
    url: str | None, data_dir: str | None, port: str | None, may_create: bool = False
) -> Iterator["Engine"]:
    from sqlalchemy.exc import SQLAlchemyError

    from sluice.services.gateway.db.engine import cause_of, open_database, sqlite_file

    flags = {"model": "unused", "database_url": url, "data_dir": data_dir, "port": port}
    settings = read_settings(flags)
    if (file := sqlite_file(settings)) and not file.exists():
        problem = f"No server has used {file if settings.database_url else file.parent} yet."
        advice = "For another, give its --port, --data-dir or --database-url."
        if not may_create:
            raise SluiceError(f"{problem} {advice}")
        _say(f"{problem} {advice}")
    engine = open_database(settings)
    try:
        yield engine
    except SQLAlchemyError as error:
        raise SluiceError(f"The database failed: {cause_of(error)}") from error
    finally:
        engine.dispose()


def _print(columns: Sequence[str], rows: list[dict[str, Any]], output: Format) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale
        encoding = "utf-8" if output is Format.csv else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    if output is Format.json:
        print(json.dumps(rows, indent=2))
    elif output is Format.csv:
        writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    else:
        from rich.console import Console
        from rich.table import Table

        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*("-" if value is None else str(value) for value in row.values()))
        Console(width=1000, markup=False, emoji=False, highlight=False).print(table)  # cut nothing


def _moment(seconds: int | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _say(text: str) -> None:
    """Print a message to stderr, as stdout is for what a script would keep."""
    print(text, file=sys.stderr)
