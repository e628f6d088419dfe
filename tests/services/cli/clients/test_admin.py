"""`sluice admin`, against a running server."""

import json
import os

from tests.services.cli.support import error_of, sluice


def admin(rig, *arguments):
    result = sluice("admin", *arguments, env={"SLUICE_URL": rig.url})
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_each_command_does_what_its_route_does(rig):
    admin(rig, "clear", "--tiers", "device,host", "--no-resume")
    assert admin(rig, "status")["transfers"]["paused"]
    admin(rig, "resume-transfers")
    admin(rig, "pause", "--mode", "wait")
    queued = rig.start([5, 6], request_id="mine")
    assert admin(rig, "abort", "mine") == {"aborted": 1} and queued.result().finishes == ["abort"]
    admin(rig, "sleep", "--level", 2)
    receipt = admin(rig, "weights", os.path.relpath(rig.checkpoint(1)), "--version", "v1")
    admin(rig, "wake")
    admin(rig, "resume")
    assert rig.checked(rig.generate([5, 6])).version == receipt["weight_version"] == "v1"
    assert admin(rig, "operations", receipt["id"])["state"] == "done"
    kinds = [one["kind"] for one in admin(rig, "operations", "--limit", 8)["operations"]]
    assert " ".join(reversed(kinds)) == (
        "clear resume_transfers pause abort sleep update_weights wake resume"
    )
    (request,) = admin(rig, "requests", "mine", "--slow", 0, "--limit", 1)["data"]
    assert request["ending"] == "abort" and request["parts"]["paused"] > 0
    (event,) = admin(rig, "events", "--kind", "operation", "--limit", 1)["data"]
    assert event["details"]["operation"] == "resume"
    assert admin(rig, "usage", "--key", "no-key")["data"][0]["completion_tokens"] >= 4


def test_an_operation_that_is_still_being_applied_has_its_own_exit_status(rig):
    rig.process("worker").suspend()
    try:
        result = sluice("admin", "clear", "--timeout", 0.2, "--url", rig.url)
    finally:
        rig.process("worker").resume()
    assert (result.returncode, json.loads(result.stdout)["state"]) == (3, "committed")


def test_a_refusal_is_one_message(rig):
    assert "/nowhere does not exist" in error_of("admin", "weights", "/nowhere", "--url", rig.url)
