"""`sluice chat`: a conversation with a running server, printed as it streams."""

import asyncio
import contextlib
import importlib
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from sluice.services.cli.clients.client import Server, raise_if_refused, read_event
from sluice.shared.errors import SluiceError

# A terminal would take these from the model as commands. Tab and newline are let through.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(
    server: Server,
    model: str | None,
    system_prompt: str | None,
    quick: str | None,
    max_tokens: int | None,
) -> None:
    model = model or asyncio.run(_first_model(server))
    options: dict[str, Any] = {"model": model, "stream": True}
    if max_tokens:
        options["max_tokens"] = max_tokens
    history = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def ask(text: str) -> None:
        question = {"role": "user", "content": text}
        answer = asyncio.run(_print_reply(server, options | {"messages": [*history, question]}))
        history.extend([question, {"role": "assistant", "content": answer}])

    if quick is not None:
        ask(quick)
    elif not sys.stdin.isatty():
        for line in filter(None, map(str.strip, _piped_lines())):
            ask(line)
    else:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
        print(f"Chatting with {model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
        while (text := _prompt()) is not None:
            try:
                ask(text)
            except KeyboardInterrupt:
                print()
            except SluiceError as error:  # one refused message should not lose the conversation
                print(f"Error: {error}", file=sys.stderr)


def _piped_lines() -> Iterator[str]:
    """Each line as it arrives, however a file was saved: UTF-8 or UTF-16, with a BOM or CRLF."""
    with open(sys.stdin.fileno(), "rb", closefd=False) as data:
        encoding = json.detect_encoding(data.peek())
        try:
            yield from io.TextIOWrapper(data, encoding)
        except UnicodeError as error:
            raise SluiceError(f"The input is not UTF-8 or UTF-16 text: {error}") from error


def _prompt() -> str | None:
    try:
        while not (text := input("> ").strip()):
            pass
    except (EOFError, KeyboardInterrupt):
        print()
        return None
    return text


async def _first_model(server: Server) -> str:
    async with server.session() as http:
        return await server.first_model(http)


async def _print_reply(server: Server, body: dict[str, Any]) -> str:
    text, finished = "", False
    async with (
        server.session() as http,
        http.post(f"{server.url}/v1/chat/completions", json=body) as reply,
    ):
        await raise_if_refused(reply)
        try:
            async for line in reply.content:
                for choice in (read_event(line) or {}).get("choices") or []:
                    piece = (choice.get("delta") or {}).get("content") or ""
                    print(CONTROL_CHARACTERS.sub("", piece), end="", flush=True)
                    text += piece
                    finished = finished or bool(choice.get("finish_reason"))
        finally:
            print()
    if not finished:
        raise SluiceError("The server closed the stream before the reply was finished.")
    return text
