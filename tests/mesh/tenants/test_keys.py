"""Keys, limits and usage, over two gateways."""

import csv
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.tenants.usage import report
from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import connect
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import Tenant, request_line, sluice_keys, total_of, usage_of
from tests.rig.mesh import variables
from tests.server import serving
from tests.services.gateway.stand_in import events
from tests.support import wait_for

HELLO = [{"role": "user", "content": "w7 w8 w9"}]


def test_the_first_key_closes_an_open_server_and_revoking_it_opens_nothing(tiny_model, tmp_path):
    def statuses(client):
        return client.complete().status_code, client.http.get("/admin/status").status_code

    folder = "--data-dir", tmp_path / "data"
    settings = Settings(model="unused", data_dir=folder[1])
    assert "No server has used" in sluice_keys("list", *folder, status=1).stderr
    with serving(tiny_model("llama"), *folder, env=variables(swap_space=0)) as server:
        nobody = Tenant(server.url)
        assert statuses(nobody) == (200, 200)
        anyones = nobody.upload(b"{}").id
        made = sluice_keys("create", "Zoë", "--tokens-per-minute", 900, *folder)
        holder = Tenant(server.url, made.stdout.strip())
        assert (statuses(holder), statuses(nobody)) == ((200, 403), (401, 403))
        assert holder.http.get(f"/v1/files/{anyones}").status_code == 404
        sluice_keys("revoke", holder.key, *folder)
        wait_for(lambda: holder.http.get("/version").status_code == 401, "the revocation")
        assert statuses(holder) == statuses(nobody) == (401, 403)
        (listed,) = json.loads(sluice_keys("list", "--format", "json", *folder).stdout)
        assert (listed["name"], listed["tokens_per_minute"]) == ("Zoë", 900) and listed["revoked"]
        wait_for(lambda: len(report(open_database(settings))) >= 2, "the usage")
        table = sluice_keys("usage", *folder, env={"PYTHONIOENCODING": "ascii"}).stdout
        assert "Zo\\xeb" in table and "no-key" in table
        assert "no key 'Zoe'" in sluice_keys("usage", "--key", "Zoe", *folder, status=1).stderr
        sluice_keys("forget", "Zoë", *folder)
        sluice_keys("open", *folder)
        wait_for(lambda: statuses(nobody) == (200, 200), "the server to open again")
        stored = b"".join(path.read_bytes() for path in folder[1].glob("sluice.db*"))
        assert holder.key.encode() not in stored + server.log().encode()


def test_a_key_works_at_once_at_every_gateway_and_stops_at_every_one(fleet):
    holders = fleet.new_key()
    assert [holder.complete().status_code for holder in holders] == [200, 200]
    fleet.keys.revoke(holders[0].id)
    for holder in holders:
        wait_for(lambda h=holder: h.complete().status_code == 401, "the revocation")
    with pytest.raises(openai.AuthenticationError):
        holders[1].openai.files.list()


def test_usage_equals_the_sum_of_the_replies_of_every_kind(fleet):
    one, two = fleet.new_key()
    prompt, few = list(range(100, 140)), {"max_tokens": 5, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    replies = []
    for holder in (one, two):
        for path, body in [
            ("/v1/completions", {"prompt": prompt} | few),
            ("/v1/completions", {"prompt": [prompt, [5]], "n": 3} | few),
            ("/v1/completions", {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1}),
            ("/v1/completions", {"prompt": prompt, "max_tokens": 50, "stop": "w"}),
            ("/v1/completions", {"prompt": prompt, "n": 2} | few | streamed),
            ("/v1/chat/completions", {"messages": HELLO} | few),
            ("/v1/chat/completions", {"messages": HELLO} | few | streamed),
            ("/inference/v1/generate", {"token_ids": prompt, "sampling_params": few}),
        ]:
            reply = holder.http.post(path, json=body).raise_for_status()
            replies.append(
                list(events(reply.iter_lines()))[-2] if "stream" in body else reply.json()
            )
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 3}}
        meta = holder.http.post("/generate", json=body).json()["meta_info"]
        replies.append({"usage": meta | {"prompt_tokens_details": meta}})
        assert holder.complete(prompt=[-1]).status_code == 400
        assert holder.complete(n=9).status_code == 429
        holder.http.post("/tokenize", json={"prompt": "w5"}).raise_for_status()
    batch = one.wait(one.start([*(request_line(n, prompt=prompt) for n in range(9)), "bad"]))
    replies += [line["response"]["body"] for line in two.lines(batch.output_file_id)]
    expected = usage_of(replies)
    assert expected["requests"] == 27 and expected["cached_tokens"]
    fleet.wait_for_usage(one, expected)
    exported = sluice_keys("usage", "--key", one.id, "--format", "csv", env=fleet.env).stdout
    rows = [
        {name: int(row[name]) for name in expected} for row in csv.DictReader(exported.splitlines())
    ]
    assert total_of(rows) == expected


def test_a_stream_that_is_cut_off_counts_what_was_sent(fleet):
    holder, _ = fleet.new_key(tokens_per_minute=3)
    body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "return_token_ids": True}
    with holder.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        chunks, seen = events(reply.iter_lines()), 0
        while seen < 20:
            seen += len(next(chunks)["choices"][0]["token_ids"])
    wait_for(lambda: fleet.usage(holder)["completion_tokens"] >= seen, "all of it to be counted")
    assert "3 tokens a minute" in holder.complete().text


def test_a_gateway_that_is_told_to_stop_writes_its_last_usage(fleet):
    _, holder = fleet.new_key()
    replies = [holder.complete().json() for _ in range(3)]
    fleet.servers["gateway 1"].process.send_signal(signal.SIGTERM)
    assert fleet.servers["gateway 1"].process.wait(60) == 0
    try:
        assert fleet.usage(holder) == usage_of(replies)
    finally:
        fleet.kill("gateway 1")
        fleet.launch("gateway 1")
        fleet.wait_until_up()


def test_a_request_limit_is_shared_by_the_gateways_and_spares_other_keys(fleet):
    holders, (other, _) = fleet.new_key(requests_per_minute=2), fleet.new_key(requests_per_minute=2)
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(Tenant.complete, holders * 8))
    assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 14
    with pytest.raises(openai.RateLimitError, match="2 requests a minute") as refusal:
        holders[0].openai.chat.completions.create(model="tiny", messages=HELLO)
    assert 1 < int(refusal.value.response.headers["retry-after"]) <= 30
    assert other.complete().is_success and holders[0].upload(b"{}").id


def test_a_token_limit_holds_at_both_gateways_across_a_redis_that_restarts_empty(fleet):
    one, two = fleet.new_key(tokens_per_minute=10)
    assert one.complete(max_tokens=200, ignore_eos=True).is_success
    fleet.restart_redis()
    wait_for(
        lambda: connect(fleet.env["SLUICE_REDIS_URL"]).exists(redis_keys.rate_limits(one.id)), "it"
    )
    for holder in (two, one):
        refusal = holder.complete()
        assert refusal.status_code == 429 and int(refusal.headers["retry-after"]) > 600
