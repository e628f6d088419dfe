"""Use a server of the released commit, kill it, and store its database and KV store as fixtures.

    python -m tests.data.make_used_database RELEASED_CHECKOUT/.venv/bin/python

Run it once, for a release: what tests/mesh/tenants/test_upgrade.py opens must be that release's.
"""

import base64
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.mesh.tenants.support import Tenant, request_line
from tests.rig.mesh import store_files, variables
from tests.rig.reference import write_checkpoint
from tests.server import environment, serving
from tests.support import DATA, running_postgres, wait_for

PROMPT = list(range(1000, 1020))  # one full block
LONG_LINE = {"prompt": [7], "max_tokens": 250, "ignore_eos": True}


def use(command, folder, url):
    """Return what the server showed before it was killed."""
    env = variables(data_dir=folder, kv_store=folder / "store", admin_key="root")
    env |= {"SLUICE_DATABASE_URL": url} if url else {}

    def keys(*arguments):
        full = [*command, "keys", *arguments]
        return subprocess.check_output(full, env=environment(env), cwd=folder, text=True).strip()

    secrets = {name: keys("create", name, "--tokens-per-minute=99999") for name in ("zoë", "bob")}
    with serving(write_checkpoint(folder / "model", 0), env=env, command=command) as server:
        zoe, bob, admin = (Tenant(server.url, key) for key in (*secrets.values(), "root"))
        reply = zoe.complete(prompt=PROMPT, max_tokens=4, temperature=0).raise_for_status().json()
        bob.complete().raise_for_status()
        keys("revoke", "bob")
        short = [request_line(n, prompt=[5 + n], max_tokens=2) for n in range(2)]
        done = zoe.wait(zoe.start([*short, "not JSON"], metadata={"run": "7 🦊"}))
        zoe.upload(bytes(range(256)), "données.jsonl")
        wait_for(lambda: len(json.loads(keys("usage", "--format=json"))) == 2, "usage", 60)
        half = zoe.start([*short, request_line("long", **LONG_LINE)])
        zoe.wait_for_answers(half, 2)
        admin.http.post("/pause?mode=keep").raise_for_status()
        untouched = zoe.start(short)
        zoe.wait(untouched, lambda now: now.status == "in_progress")
        batches = zoe.http.get("/v1/batches").json()["data"]
        assert [b["request_counts"]["completed"] for b in batches] == [0, 2, 2] and done.errors
        files = zoe.http.get("/v1/files").json()["data"]
        contents = {file["id"]: zoe.openai.files.content(file["id"]).content for file in files}
        server.process.kill()
    entries = {
        path.relative_to(folder): path.read_bytes() for path in store_files(folder / "store")
    }
    assert entries
    return {
        "made_at": int(time.time()),
        "secrets": secrets,
        "keys": json.loads(keys("list", "--format=json")),
        "usage": json.loads(keys("usage", "--format=json")),
        "batches": batches,
        "files": files,
        "contents": in_base64(contents),
        "kv_store": in_base64(entries),
        "prompt": PROMPT,
        "text": reply["choices"][0]["text"],
    }


def in_base64(contents):
    return {str(name): base64.b64encode(data).decode() for name, data in contents.items()}


def dump(folder, url):
    if not url:
        return list(sqlite3.connect(folder / "sluice.db").iterdump())
    text = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
    return [line for line in text.splitlines() if line and not line.startswith(("--", "\\", "SET"))]


def main(python):
    shown = {}
    with running_postgres() as postgres:
        for dialect, url in (("sqlite", None), ("postgresql", postgres)):
            with tempfile.TemporaryDirectory() as name:
                shown[dialect] = use([python, "-P", "-m", "sluice.services.cli"], Path(name), url)
                lines = [
                    "-- Made by make_used_database.py. Never edit this.",
                    *dump(Path(name), url),
                ]
            (DATA / f"used.{dialect}.sql").write_text("\n".join(lines) + "\n")
    (DATA / "used.json").write_text(json.dumps(shown, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
