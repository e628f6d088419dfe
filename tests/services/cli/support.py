"""What the CLI's tests share: a tiny model, one-shot commands, and views of processes."""

import contextlib
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from tests.server import SLUICE, environment, launched

TINY_CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TINY_FLAGS = ("--load-format", "dummy", "--device", "cpu", "--num-device-blocks", "1024")


def write_tiny_model(folder, tokenizer_folder):
    """A Llama with no weights, for TINY_FLAGS."""
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    return folder


def sluice(*arguments, env=None, command=SLUICE, stdin=""):
    """Run the `sluice` command to its end. `stdin` may be text or bytes."""
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=environment(env),
        input=stdin if isinstance(stdin, str) else stdin.decode(errors="surrogateescape"),
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=120,
    )


def the_error(status, output):
    """The one message of a command that failed cleanly."""
    errors = [line for line in output.splitlines() if line.startswith("Error: ")]
    assert (status, len(errors)) == (1, 1), output
    assert "Traceback" not in output, output
    return errors[0]


def error_of(*arguments, **options):
    result = sluice(*arguments, **options)
    return the_error(result.returncode, result.stderr)


def start_error(*arguments, **options):
    """As `error_of`, for a command that would otherwise take a port and a data folder."""
    with launched(*arguments, **options) as server:
        return the_error(server.process.wait(120), server.log())


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def children_named(server, service):
    children = psutil.Process(server.process.pid).children()
    if service == "redis":
        return [child for child in children if child.name() == "redis-server"]
    return [child for child in children if service in child.cmdline()]


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


@contextlib.contextmanager
def http_server(handler):
    """Yield the URL of a local server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
