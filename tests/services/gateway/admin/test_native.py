"""The shapes of the routes under /admin, and what they refuse."""

import contextlib
import sqlite3

import pytest

from tests.rig.mesh import P_BLOCKS


def test_the_status_has_every_field(rig):
    rig.put_in_every_tier()
    status = rig.status()
    assert status.pop("epoch") > 0 and rig.seeds[status.pop("weight_version")] == 0
    pids = {name.replace("-", "_"): one.process.pid for name, one in rig.servers.items()}
    del pids["gateway"]
    replica = {"id": "0", "role": "mixed", "ready": True, "running": 0, "waiting": 0, "pids": pids}
    replica |= {"draining": False, "excluded": None, "handoffs": {}}
    replica["blocks"] = {
        "device": {"total": 64, "used": 0, "cached": P_BLOCKS},
        "host": {"total": 256, "used": 0, "cached": P_BLOCKS},
    }
    assert status == {
        "paused": False,
        "sleeping": False,
        "operation": None,
        "transfers": {"paused": False, "inflight": 0},
        "replicas": [replica],
    }


def test_operations_are_logged_with_how_they_ended(rig):
    receipt = rig.do("pause", mode="wait")
    rig.post("weights", model="/nowhere")
    failed, done = rig.http.get("/admin/operations?limit=2").json()["operations"]
    assert (failed["kind"], failed["state"]) == ("update_weights", "failed")
    assert "/nowhere" in failed["error"]
    assert (done["state"], done["arguments"]["mode"]) == ("done", "wait")
    assert rig.http.get(f"/admin/operations/{receipt['id']}").json() == done
    for missing in ("0" * 32, "%00"):
        assert rig.http.get(f"/admin/operations/{missing}").status_code == 404


def test_requests_go_on_while_the_database_fails_and_admin_calls_say_so(rig):
    with contextlib.closing(sqlite3.connect(rig.folder / "sluice.db", timeout=30)) as database:
        database.execute("ALTER TABLE control RENAME TO hidden")
        try:
            reply = rig.post("pause")
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "database_failed")
            assert rig.cached() == 0
        finally:
            database.execute("ALTER TABLE hidden RENAME TO control")
    assert not rig.status()["paused"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("cache/clear", {"tiers": ["disk"]}, "tiers"),
        ("cache/clear", {"tiers": []}, "tiers"),
        ("cache/clear", {"tier": ["host"]}, "tier"),
        ("cache/clear", {"timeout": 0}, "timeout"),
        ("pause", {"mode": "freeze"}, "mode"),
        ("weights", {}, "model"),
        ("weights", {"model": "a\0b"}, "model"),
        ("weights", {"model": "/" + "x" * 300}, "model"),
        ("weights", {"model": "/tmp", "version": "a\n"}, "version"),
        ("sleep", {"level": 3}, "level"),
        ("wake", {"tags": ["all"]}, "tags"),
        ("abort", {"request_ids": "one"}, "request_ids"),
        ("abort?request_ids=one", {}, "request_ids"),
        ("cache/clear?tiers=host", {}, "tiers"),
        ("pause?mode=abort", {}, "mode"),
        ("sleep?level=2", {}, "level"),
        ("/pause?mode=never", {}, "mode"),
        ("/pause?clear_cache=maybe", {}, "clear_cache"),
        ("/sleep?level=x", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
        ("/update_weights", {}, "weight_dir"),
    ],
)
def test_bad_input_gets_400_that_names_the_field_and_changes_nothing(rig, path, body, param):
    before = rig.status()
    reply = rig.post(path, **body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    after = rig.status()
    assert all(before[key] == after[key] for key in before.keys() - {"replicas"})
