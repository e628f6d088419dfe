"""Files and batches through OpenAI's own client, over two gateways."""

import random
import signal
import socket

import openai
import pytest
import sqlalchemy as sql

from sluice.services.gateway.db.schema import BATCHES
from tests.mesh.tenants.support import request_line, usage_of
from tests.support import wait_for

CHAT = "/v1/chat/completions"
LONG = {"prompt": [5], "max_tokens": 990, "ignore_eos": True}


def numbered(count, max_tokens=2):
    body = {"max_tokens": max_tokens, "ignore_eos": True}
    return [request_line(n, prompt=[5 + n % 900], **body) for n in range(count)]


def check_answered_once(fleet, holder, batch, count):
    replies = [line["response"]["body"] for line in holder.lines(batch.output_file_id)]
    assert [line["custom_id"] for line in holder.lines(batch.output_file_id)] == [
        str(n) for n in range(count)
    ]
    assert (batch.status, batch.request_counts.completed) == ("completed", count)
    assert {reply["choices"][0]["finish_reason"] for reply in replies} == {"length"}
    assert fleet.usage(holder) == usage_of(replies)


def running(fleet):
    return fleet.admin.replica()["running"]


def test_a_file_is_the_same_at_every_gateway_until_it_is_deleted(fleet):
    one, two = fleet.new_key()
    data, name = random.Random(0).randbytes(2_500_000), "../é <b>'; 🦊.jsonl"
    file = one.upload(data, name, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.filename, file.bytes, file.expires_at) == (name, len(data), file.created_at + 3600)
    assert two.openai.files.wait_for_processing(file.id) == file
    assert two.openai.files.content(file.id).read() == data
    ids = [file.id, *(one.upload(b"").id for _ in range(4))]
    assert [f.id for f in two.openai.files.list(limit=2, order="asc", purpose="batch")] == ids
    assert [two.openai.files.delete(f.id).id for f in two.openai.files.list(limit=2)] == ids[::-1]
    with pytest.raises(openai.NotFoundError):
        one.openai.files.content(file.id)


def test_a_batch_answers_as_live_requests_do_and_names_its_bad_lines(fleet):
    one, two = fleet.new_key()
    bodies = [
        {"model": "tiny", "messages": [{"role": "user", "content": f"w{n}"}], "max_tokens": 6}
        | {"temperature": 0}
        for n in range(10, 30)
    ]
    lines = [request_line(n, CHAT, **body) for n, body in enumerate(bodies)]
    lines[2:2] = ["", "{not json", lines[0], request_line("cold", CHAT, **bodies[0], top_p=7)]
    lines += [request_line("many", CHAT, **bodies[0], n=9), ""]
    made = one.start("\r\n".join(lines).encode("utf-8-sig"), CHAT, metadata={"a": "\0 🦊"})
    one.openai.files.delete(made.input_file_id)
    batch = two.wait(made)
    assert (batch.status, batch.metadata) == ("completed", {"a": "\0 🦊"})
    assert batch.request_counts.to_dict() == {"total": 24, "completed": 20, "failed": 4}
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
    expected = [(4, "invalid_json_line"), (5, "duplicate_custom_id"), (6, "invalid_request")]
    expected.append((25, "queue_full"))
    assert [(error.line, error.code) for error in batch.errors.data] == expected
    errors = two.lines(batch.error_file_id)
    assert [(e["error"]["line"], e["error"]["code"]) for e in errors] == expected
    assert (errors[2]["custom_id"], errors[2]["response"]["status_code"]) == ("cold", 400)
    assert errors[2]["error"]["message"].startswith("Line 6: Invalid top_p")
    answers = two.lines(batch.output_file_id)
    for n, (line, body) in enumerate(zip(answers, bodies, strict=True)):
        live = one.openai.chat.completions.create(**body).choices[0].message.content
        assert (line["custom_id"], line["error"]) == (str(n), None)
        assert line["response"]["body"]["choices"][0]["message"]["content"] == live
    usage = usage_of(line["response"]["body"] for line in answers)
    assert batch.usage.total_tokens == usage["prompt_tokens"] + usage["completion_tokens"]
    with pytest.raises(openai.ConflictError, match="completed"):
        one.openai.batches.cancel(batch.id)
    empty = one.wait(one.start(b"\r\n"))
    assert (empty.status, empty.errors.data[0].code) == ("failed", "empty_file")
    assert [listed.id for listed in two.openai.batches.list(limit=1)] == [empty.id, batch.id]


def test_a_bad_call_is_refused_by_the_name_of_its_field(fleet):
    holder, _ = fleet.new_key()
    post, get, file = holder.http.post, holder.http.get, {"file": ("a", b"{}")}
    good = {"input_file_id": holder.upload(b"{}").id, "endpoint": CHAT}
    soon = {"purpose": "batch", "expires_after[seconds]": "5"}
    form = {"content-type": "multipart/form-data; boundary=b"}
    named = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a\0"\r\n\r\n{}\r\n--b'
    purpose = b'\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b--\r\n'
    for reply, status, param in [
        (post("/v1/files", json={}), 400, "file"),
        (post("/v1/files", headers=form, content=b"junk"), 400, "file"),
        (post("/v1/files", headers=form, content=named + purpose), 400, "file"),
        (post("/v1/files", headers=form, content=named[:-5].replace(b"\0", b"")), 400, "file"),
        (post("/v1/files", files=file, data={"purpose": "fine-tune"}), 400, "purpose"),
        (post("/v1/files", files=file, data=soon), 400, "expires_after"),
        (get("/v1/files", params={"after": "\0"}), 400, "after"),
        (get("/v1/files", params={"purpose": "\0"}), 400, "purpose"),
        (get("/v1/batches", params={"limit": 0}), 400, "limit"),
        (get("/v1/files/%00'"), 404, "file_id"),
        (post("/v1/batches/%00/cancel"), 404, "batch_id"),
        (post("/v1/batches", json=good | {"input_file_id": "\0"}), 404, "input_file_id"),
        (post("/v1/batches", json=good | {"endpoint": "/admin/pause"}), 400, "endpoint"),
        (post("/v1/batches", json=good | {"completion_window": "1h"}), 400, "completion_window"),
        (post("/v1/batches", json=good | {"metadata": {"a": 1}}), 400, "metadata"),
    ]:
        assert (reply.status_code, reply.json()["error"]["param"]) == (status, param), reply.text
    head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {holder.key}\r\n"
    head += f"Content-Type: {form['content-type']}\r\nContent-Length: {2**30}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", fleet.servers["gateway 0"].port), 30) as client:
        client.sendall(head.encode())
        assert client.recv(12) == b"HTTP/1.1 413"  # with none of the body sent
    assert len(holder.openai.files.list().data) == 1


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_cut_short_keeps_its_answers_and_frees_its_rows(fleet, ending):
    one, two = fleet.new_key()
    lines = numbered(3) + [request_line(f"long {n}", **LONG) for n in range(3000)]
    batch = one.wait_for_answers(one.start(lines), 3)
    assert (batch.status, batch.output_file_id) == ("in_progress", None)
    if ending == "cancelled":
        assert two.openai.batches.cancel(batch.id).status == "cancelling"
    else:
        with fleet.engine.begin() as connection:
            connection.execute(sql.update(BATCHES).filter_by(id=batch.id).values(expires_at=1))
    batch = two.wait(batch)
    answers, rest = one.lines(batch.output_file_id), one.lines(batch.error_file_id)
    assert batch.status == ending and getattr(batch, f"{ending}_at") and batch.errors is None
    assert len(answers) >= 3 and {line["error"]["code"] for line in rest} == {f"batch_{ending}"}
    assert len({line["custom_id"] for line in answers + rest}) == len(answers + rest) == 3003
    wait_for(lambda: not running(fleet), "the rows to be free")


def test_a_live_request_takes_a_row_from_a_batch_that_fills_them_all(fleet):
    def preemptions():
        return fleet.servers["gateway 0"].metric("vllm:num_preemptions_total")

    (holder, _), (live, _), before = fleet.new_key(), fleet.new_key(), preemptions()
    batch = holder.start([request_line(n, **LONG, priority=-9) for n in range(50)])
    wait_for(lambda: running(fleet) == 8, "the batch to fill the rows")
    for _ in range(3):
        assert live.complete(priority=2**63 - 1).is_success
    wait_for(lambda: preemptions() > before, "a preemption")
    fleet.keys.revoke(holder.id)
    wait_for(lambda: not running(fleet), "the revoked key's batch to stop")
    wait_for(lambda: row_of(fleet, batch).status == "cancelled", "its cancellation")


def test_a_batch_waits_for_its_keys_limit_and_leaves_room_for_live_requests(fleet):
    holder, _ = fleet.new_key(requests_per_minute=4)
    batch = holder.wait_for_answers(holder.start(numbered(100)), 2)
    assert holder.complete().is_success
    holder.openai.batches.cancel(batch.id)
    assert holder.wait(batch).request_counts.completed < 10


def start_held(fleet, holder):
    """Pause, and start 40 lines that cannot finish, after a bad one whose answer is saved."""
    fleet.admin.do("pause")
    batch = holder.wait(holder.start(["bad", *numbered(40)]), lambda now: now.request_counts.failed)
    wait_for_lines(fleet)
    return batch


def wait_for_lines(fleet):
    wait_for(lambda: (fleet.admin.replica() or {}).get("waiting"), "lines to reach the replica")


def resume_and_check(fleet, holder, batch):
    wait_for(lambda: fleet.using("root", 1).http.post("/admin/resume").is_success, "a resume", 120)
    batch = holder.wait(batch)
    check_answered_once(fleet, holder, batch, 40)
    assert batch.request_counts.failed == len(holder.lines(batch.error_file_id)) == 1


def row_of(fleet, batch):
    with fleet.engine.connect() as connection:
        return connection.execute(sql.select(BATCHES).filter_by(id=batch.id)).one()


def test_a_batch_outlasts_an_abort_a_sleep_and_a_redis_that_restarts_empty(fleet):
    holder, _ = fleet.new_key()
    batch = start_held(fleet, holder)
    wait_for(lambda: fleet.admin.do("abort")["aborted"], "an abort to end some lines")
    fleet.admin.do("sleep")
    fleet.admin.do("wake")
    wait_for_lines(fleet)
    fleet.kill("redis")
    fleet.launch("redis")
    resume_and_check(fleet, holder, batch)


def test_another_gateway_takes_over_from_one_that_stalls_and_each_line_is_answered_once(fleet):
    one, two = fleet.new_key()
    first, second = (fleet.servers[f"gateway {n}"] for n in (0, 1))
    second.process.send_signal(signal.SIGSTOP)
    try:
        batch = start_held(fleet, one)
        first.process.send_signal(signal.SIGSTOP)
        stalled = row_of(fleet, batch).holder
        second.process.send_signal(signal.SIGCONT)
        wait_for(lambda: row_of(fleet, batch).holder != stalled, "the lease to pass", 60)
        resume_and_check(fleet, two, batch)
    finally:
        for server in (first, second):
            server.process.send_signal(signal.SIGCONT)
    wait_for(lambda: batch.id in first.log(), "the first gateway to give up")
    check_answered_once(fleet, one, one.wait(batch), 40)


def test_without_its_database_a_gateway_serves_and_counts_and_then_resumes_its_batch(fleet):
    (holder, _), (live, _) = fleet.new_key(), fleet.new_key(tokens_per_minute=10**6)
    replies = [live.complete().json()]
    batch = holder.wait_for_answers(holder.start(numbered(64, max_tokens=30)), 1)
    with fleet.database_down():
        refusal = holder.http.get("/v1/batches")
        assert refusal.status_code == 503 and fleet.folder.name not in refusal.text
        replies += [live.complete().raise_for_status().json() for _ in range(3)]
        log = fleet.servers["gateway 0"].log
        wait_for(lambda: "The database failed, for usage" in log(), "a write to fail")
    fleet.wait_for_usage(live, usage_of(replies))
    check_answered_once(fleet, holder, holder.wait(batch), 64)


def test_gateways_that_are_told_to_stop_hand_their_batch_back(fleet):
    holder, _ = fleet.new_key()
    batch, names = start_held(fleet, holder), ["gateway 0", "gateway 1"]
    for name in names:
        fleet.servers[name].process.terminate()
    assert [fleet.servers[name].process.wait(60) for name in names] == [0, 0]
    row = row_of(fleet, batch)
    fleet.kill(*names)
    fleet.launch(*names)
    for name in names:
        fleet.servers[name].wait_until_healthy()
    resume_and_check(fleet, holder, batch)
    assert (row.status, row.holder, row.held_until) == ("in_progress", None, 0)
