"""`chat` and `bench` against a stand-in server, which records requests and can misbehave."""

import asyncio
import hashlib
import json
from dataclasses import dataclass, field, replace

import aiohttp
import pytest

from sluice.services.cli.clients.bench import BenchServer, measure_workload
from sluice.services.cli.clients.workloads import FURTHER_WORKLOADS, choose_workloads
from sluice.shared.errors import SluiceError
from tests.services.cli.support import QuietHandler, error_of, http_server, sluice
from tests.support import free_port

REPLY = ["[bold]a[/bold] ", "data: [/x] :smile:", "\x1b[2Jb"]
CACHED = 400
SMALL = ("single", "--scale", 0.5)  # two requests, one after the other


@dataclass
class Peer:
    url: str = ""
    bodies: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    unhealthy_probes: int = 0
    has_gpu_counters: bool = False
    status: int = 200
    ending: list | None = None  # events that replace the proper end of a stream


def handler_for(peer):
    class Handler(QuietHandler):
        def do_GET(self):
            if self.path == "/v1/models":
                self.reply(200, {"data": [{"id": "first"}, {"id": "second"}]})
            elif self.path == "/health":
                peer.unhealthy_probes -= 1
                self.reply(503 if peer.unhealthy_probes >= 0 else 200, b"")
            elif self.path == "/metrics" and peer.has_gpu_counters:
                served = len(peer.bodies)
                lines = [
                    f'sluice:gpu_busy_seconds_total{{model_name="a b"}} {3 * served}',
                    f'sluice:gpu_starved_seconds_total{{model_name="a b"}} {50 + served}',
                ]
                self.reply(200, "\n".join(lines).encode())
            else:
                self.reply(404, b"Not found")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            peer.bodies.append(body)
            peer.keys.add(self.headers["Authorization"])
            if peer.status != 200 or peer.unhealthy_probes > 0:
                self.reply(max(peer.status, 400), {"error": {"message": "no room"}})
                return
            events = [{"choices": [{"delta": {"content": piece}}]} for piece in REPLY]
            usage = {"completion_tokens": body.get("max_tokens")}
            usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
            proper = [
                {"choices": [{"delta": {}, "finish_reason": "length"}]},
                {"choices": [], "usage": usage},
            ]
            events += proper if peer.ending is None else peer.ending
            lines = [*map(json.dumps, events), "[DONE]"]
            self.reply(200, "".join(f"data: {line}\n\n" for line in lines).encode())

    return Handler


@pytest.fixture
def peer():
    peer = Peer()
    with http_server(handler_for(peer)) as peer.url:
        yield peer


def test_chat_prints_the_reply_as_plain_text(peer):
    result = sluice("chat", "--url", f"{peer.url}/v1/", "-q", "Hi", "--api-key", "k")
    assert result.stdout == "[bold]a[/bold] data: [/x] :smile:[2Jb\n"
    assert (peer.bodies[0]["model"], peer.keys) == ("first", {"Bearer k"})


def test_chat_sends_the_whole_conversation_with_each_turn(peer):
    flags = ("--model", "second", "--system-prompt", "Be brief.")
    assert sluice("chat", *flags, env={"SLUICE_URL": peer.url}, stdin="A\n\nB\n").returncode == 0
    assert [body["model"] for body in peer.bodies] == ["second", "second"]
    assert [(turn["role"], turn["content"]) for turn in peer.bodies[1]["messages"]] == [
        ("system", "Be brief."),
        ("user", "A"),
        ("assistant", "".join(REPLY)),
        ("user", "B"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_reads_a_file_however_it_was_saved(peer, encoding):
    result = sluice("chat", "--url", peer.url, stdin="Écluse\r\n水门".encode(encoding))
    assert result.returncode == 0, result.stderr
    assert [body["messages"][-1]["content"] for body in peer.bodies] == ["Écluse", "水门"]


def test_chat_refuses_input_that_is_not_text(peer):
    assert "not UTF-8" in error_of("chat", "--url", peer.url, stdin="Écluse\n".encode("latin-1"))
    assert peer.bodies == []


@pytest.mark.parametrize("command", [("chat", "-q", "Hi"), ("bench", *SMALL)], ids=lambda c: c[0])
class TestFailures:
    def test_an_absent_server_gets_one_message(self, command):
        url = f"http://127.0.0.1:{free_port()}"
        assert f"Cannot reach {url}" in error_of(*command, "--url", url)

    def test_a_refusal_is_quoted(self, command, peer):
        peer.status = 429
        assert "429: no room" in error_of(*command, "--url", peer.url)

    def test_an_error_inside_a_stream_is_quoted(self, command, peer):
        peer.ending = [{"error": {"message": "the replica died"}}]
        assert "the replica died" in error_of(*command, "--url", peer.url)

    def test_a_stream_cut_short_is_an_error(self, command, peer):
        peer.ending = []
        assert "stream" in error_of(*command, "--url", peer.url)


def test_bench_refuses_to_time_fewer_tokens_than_it_asked_for(peer):
    peer.ending = [{"choices": [], "usage": {"completion_tokens": 1}}]
    assert "Asked for 128 tokens and got 1" in error_of("bench", *SMALL, "--url", peer.url)


def test_bench_waits_warms_up_on_other_prompts_and_prints_a_table(peer):
    peer.unhealthy_probes = 3
    table = sluice("bench", *SMALL, "--url", peer.url, "--wait", 60).stdout
    assert "single" in table and "TTFT" in table and "starved" not in table
    assert len({tuple(body["prompt"]) for body in peer.bodies}) == len(peer.bodies) == 4


def test_bench_gives_up_on_a_server_that_stays_unhealthy(peer):
    peer.unhealthy_probes = 10**6
    assert "not healthy" in error_of("bench", "--url", peer.url, "--wait", 0.2)


def test_the_starved_share_covers_the_timed_run_alone(peer):
    peer.has_gpu_counters = True
    row = json.loads(sluice("bench", *SMALL, "--url", peer.url, "--json").stdout)
    assert row["starved_share"] == 0.25


def test_the_workloads_are_those_behind_the_published_figures():
    bodies = [workload.bodies(seed=0) for workload in choose_workloads([], scale=1)]
    digest = hashlib.sha256(json.dumps(bodies, sort_keys=True).encode()).hexdigest()
    assert digest[:16] == "88f596435779fbf1"
    further = json.dumps([workload.sessions(0) for workload in FURTHER_WORKLOADS], sort_keys=True)
    assert hashlib.sha256(further.encode()).hexdigest()[:16] == "a010acb0bf8e0042"


def test_bench_sends_each_session_turn_by_turn_and_reports_the_cache(peer):
    flags = ("agents", "--scale", 0.1, "--no-warm-up", "--json")
    row = json.loads(sluice("bench", *flags, "--url", peer.url).stdout)
    prompts = [body["prompt"] for body in peer.bodies]
    assert row["cached_share"] == round(CACHED * 16 / sum(map(len, prompts)), 3)
    for last in prompts[-1], next(p for p in prompts[::-1] if p[:450] != prompts[-1][:450]):
        turns = [len(prompt) for prompt in prompts if prompt == last[: len(prompt)]]
        assert len(turns) == 8 and turns == sorted(turns)


def test_sessions_wait_for_their_arrival(peer):
    [workload] = choose_workloads(["arrivals"], 0.02)
    workload = replace(workload, span=0.5)

    async def measure():
        async with aiohttp.ClientSession() as http:
            return await measure_workload(BenchServer(http, peer.url, "first"), workload, 0)

    assert asyncio.run(measure())["seconds"] >= round(workload.sessions(0)[-1].arrival, 3) > 0.2


def test_another_seed_gives_other_prompts():
    (single,) = choose_workloads(["single"], scale=1)
    assert single.bodies(seed=1)[0]["prompt"] != single.bodies(seed=0)[0]["prompt"]


@pytest.mark.parametrize(("names", "scale"), [(["chats"], 1), ([], 0), ([], float("nan"))])
def test_an_unknown_workload_or_an_impossible_scale_is_refused(names, scale):
    with pytest.raises(SluiceError, match="chats" if names else "--scale"):
        choose_workloads(names, scale)
