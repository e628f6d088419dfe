"""Today's server on a database and a KV store that the released one used until it was killed."""

import base64
import contextlib
import json
import sqlite3
import time

import pytest

from tests.mesh.tenants.support import Tenant, sluice_keys, total_of, usage_of
from tests.rig.mesh import store_files, variables
from tests.rig.reference import write_checkpoint
from tests.server import serving
from tests.support import DATA, wait_for


def restore(dialect, shown, folder, url):
    """Put the fixture in place, with its deadlines as far off as they were."""
    script, age = (DATA / f"used.{dialect}.sql").read_text(), int(time.time()) - shown["made_at"]
    table = "public.batches" if url else "batches"
    script += f"UPDATE {table} SET expires_at = expires_at + {age}, held_until = 1;"
    if url:
        import psycopg

        with psycopg.connect(url) as connection:
            connection.execute(script)
    else:
        with contextlib.closing(sqlite3.connect(folder / "sluice.db")) as connection:
            connection.executescript(f"PRAGMA journal_mode = WAL; {script}")
    for name, data in shown["kv_store"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(data))
    for batch in shown["batches"]:
        batch["expires_at"] += age


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_a_used_database_and_kv_store_of_the_release_open_whole(dialect, request, tmp_path):
    shown = json.loads((DATA / "used.json").read_text())[dialect]
    url = request.getfixturevalue("postgres_url") if dialect == "postgresql" else None
    restore(dialect, shown, tmp_path, url)
    env = variables(data_dir=tmp_path, kv_store=tmp_path / "store")
    env |= {"SLUICE_DATABASE_URL": url} if url else {}

    def keys(command):
        return json.loads(sluice_keys(command, "--format=json", env=env).stdout)

    assert (keys("list"), keys("usage")) == (shown["keys"], shown["usage"])
    with serving(write_checkpoint(tmp_path / "model", 0), env=env) as server:
        for key in (None, shown["secrets"]["bob"]):  # bob's was revoked
            assert Tenant(server.url, key).complete().status_code == 401
        zoe = Tenant(server.url, shown["secrets"]["zoë"])
        for file in shown["files"]:
            assert zoe.http.get(f"/v1/files/{file['id']}").json() == file
            content = zoe.openai.files.content(file["id"]).content
            assert content == base64.b64decode(shown["contents"][file["id"]])

        untouched, half, done = shown["batches"]
        done["usage"]["input_tokens_details"]["cache_write_tokens"] = 0  # the release had neither
        done["usage"]["output_tokens_details"] = {"reasoning_tokens": 0}
        assert zoe.http.get(f"/v1/batches/{done['id']}").json() == done
        new_replies = []
        for before, names in ((untouched, ["0", "1"]), (half, ["0", "1", "long"])):
            batch = zoe.wait(zoe.openai.batches.retrieve(before["id"]))
            lines = zoe.lines(batch.output_file_id)
            assert (batch.status, [line["custom_id"] for line in lines]) == ("completed", names)
            replies = [line["response"]["body"] for line in lines]
            saved = before["request_counts"]["completed"]
            assert all(reply["created"] <= shown["made_at"] for reply in replies[:saved])
            new_replies += replies[saved:]

        reply = zoe.complete(prompt=shown["prompt"], max_tokens=4, temperature=0).json()
        assert reply["choices"][0]["text"] == shown["text"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        wait_for(lambda: len(store_files(tmp_path / "store")) > len(shown["kv_store"]), "new KV")
    assert total_of(keys("usage")) == total_of([*shown["usage"], usage_of([*new_replies, reply])])
