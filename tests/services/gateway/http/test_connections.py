"""What a client can make a connection hold, on a real gateway with few files, short deadlines."""

import contextlib
import http.client
import json
import random
import resource
import select
import socket
import time

import psutil
import pytest

from sluice.services.gateway.tenants.key_store import SECRET_PREFIX
from tests.services.gateway import stand_in
from tests.support import running_redis, wait_for

FILES = 256
KEY, OTHER_KEY = "one", "another"
SET_UP = f"""
import logging, resource
from sluice.services.gateway.http import connections, limits
connections.LOG_SECONDS = 0
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))
logging.basicConfig(filename={{log!r}})
"""
SHORT_DEADLINES = """
limits.HEADER_SECONDS = limits.BODY_SECONDS = limits.SEND_SECONDS = limits.IDLE_SECONDS = 2
"""
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
LIVE = b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"
MIB = 2**20


@contextlib.contextmanager
def limited_mesh(folder, log, more=""):
    with pytest.MonkeyPatch.context() as patch, running_redis() as url:
        main = SET_UP.format(log=str(log)) + more + stand_in.GATEWAY_MAIN
        patch.setattr(stand_in, "GATEWAY_MAIN", main)
        with (
            stand_in.Scheduler(url) as scheduler,
            stand_in.running_gateway(folder, url, api_key=KEY, admin_key=OTHER_KEY) as gateway,
        ):
            gateway.http.headers["Authorization"] = f"Bearer {OTHER_KEY}"
            gateway.log = log
            gateway.wait_until("/ready", 200)
            yield gateway, scheduler


@pytest.fixture(scope="module")
def mesh(smollm2_folder, tmp_path_factory):
    with limited_mesh(smollm2_folder, tmp_path_factory.mktemp("gateway") / "log") as mesh:
        yield mesh


@pytest.fixture
def connect(gateway):
    with contextlib.ExitStack() as stack:
        yield lambda data=b"": stack.enter_context(connected(gateway, data))


def connected(gateway, data=b""):
    client = socket.create_connection(("127.0.0.1", gateway.port), timeout=20)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(ConnectionError):
        client.sendall(data)
    return client


def head(path="/v1/completions", headers=b"", length=None, key=KEY):
    headers += b"" if length is None else b"Content-Length: %d\r\n" % length
    start = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    return start.encode() + headers + b"\r\n"


def post(path, fields, headers=b"", chunked=False, key=KEY):
    body = json.dumps(fields).encode()
    if not chunked:
        return head(path, headers, len(body), key) + body
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:3], body[3:], b""))
    return head(path, headers + CHUNKED, key=key) + chunks


def replies(client):
    """Yield the status and the JSON of each response on a socket."""
    with client.makefile("rb") as file:
        while line := file.readline():
            size = int(http.client.parse_headers(file).get("content-length", 0))
            yield int(line.split()[1]), json.loads(file.read(size) or "null")


def error_of(client):
    status, body = next(replies(client))
    return status, body["error"]["code"]


def has_input(client):
    poll = select.poll()
    poll.register(client, select.POLLIN)
    return bool(poll.poll(0))


def resident_mib(gateway):
    return psutil.Process(gateway.process.pid).memory_info().rss / MIB


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_ignored_and_the_connection_lives_on(connect, scheduler, chunked):
    client = connect()
    answers = replies(client)
    client.sendall(post("/v1/completions", {"prompt": [7, 8, 9]}, H2C, chunked))
    assert next(answers)[1]["usage"]["prompt_tokens"] == 3
    client.sendall(post("/tokenize", {"prompt": "Hi " * 100_000}, H2C, chunked))
    assert next(answers)[1]["count"] == 100_001
    client.sendall(LIVE[:-2] + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n" + LIVE)
    assert [next(answers), next(answers)] == [(200, {"status": "ok"})] * 2


def test_an_admin_call_that_offers_an_upgrade_keeps_its_body(connect):
    client = connect(post("/abort_request", {"rid": 5}, H2C, key=OTHER_KEY))
    assert next(replies(client))[1]["error"]["param"] == "rid"


def test_a_client_that_offers_an_upgrade_can_wait_for_100_continue(connect):
    body = b'{"prompt": "Hi"}'
    client = connect(head("/tokenize", H2C + b"Expect: 100-continue\r\n", len(body)))
    answers = replies(client)
    assert next(answers) == (100, None)
    client.sendall(body)
    assert next(answers)[1]["count"] == 1


@pytest.mark.parametrize("seed", range(4))
def test_pipelined_requests_are_answered_in_order_however_they_are_cut(connect, seed):
    draw, client = random.Random(seed), connect()
    data = b"".join(
        post("/detokenize", {"tokens": [100] * n}, draw.choice([b"", H2C]), draw.random() < 0.5)
        for n in range(30)
    )
    while data:
        cut = draw.choice([data.find(b"\r\n\r\n") + draw.randint(1, 4), draw.randint(1, 600)])
        client.sendall(data[: max(cut, 1)])
        data = data[max(cut, 1) :]
        time.sleep(0.001)
    answers = replies(client)
    assert [len(next(answers)[1]["prompt"]) for _ in range(30)] == list(range(30))


ENDLESS = {
    "line": (b"GET /", b"a"),
    "header": (b"GET /live HTTP/1.1\r\nX: ", b"a"),
    "headers": (b"GET /live HTTP/1.1\r\n", b"a:\r\n"),
    "blank lines": (b"", b"\r\n"),
    "trailer": (head(headers=CHUNKED) + b"2\r\n{}\r\n0\r\nX: ", b"a"),
    "trailers": (head(headers=CHUNKED) + b"2\r\n{}\r\n0\r\n", b"a: b\r\n"),
    "extension": (head(headers=CHUNKED) + b"2;x=", b"a"),
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_a_head_that_never_ends_gets_431(connect, kind):
    start, unit = ENDLESS[kind]
    assert error_of(connect(start + unit * MIB)) == (431, "headers_too_large")


def test_headers_may_fill_their_limit_on_each_request_of_a_connection(connect):
    def request(size):
        return LIVE[:-2] + b"X: " + b"a" * (size - len(LIVE) - 5) + b"\r\n\r\n"

    answers = replies(connect(request(2**16) * 3 + request(2**16 + 1)))
    assert [status for status, _ in answers] == [200, 200, 200, 431]


@pytest.mark.parametrize(("spaces", "status"), [(0, 400), (1, 400), (32, 200)])
def test_a_chunked_body_may_have_a_blank_line_in_32_bytes(connect, spaces, status):
    body = b'{"prompt": "Hi"%b}' % ((b" " * spaces + b"\r\n\r\n") * 5000)
    client = connect(head("/tokenize", CHUNKED) + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
    assert next(replies(client))[0] == status


def test_a_trailer_is_no_header(connect):
    request = post("/tokenize", {"prompt": "Hi"}, chunked=True)
    key = f"Authorization: Bearer {KEY}\r\n".encode()
    assert error_of(connect(request.replace(key, b"")[:-2] + key + b"\r\n"))[0] == 401


def test_requests_pipelined_without_end_are_not_read_ahead(gateway, scheduler, connect):
    scheduler.will_say([])
    before = resident_mib(gateway)
    client = connect(post("/v1/completions", {"prompt": [5]}))
    client.settimeout(1)
    with pytest.raises(TimeoutError):
        client.sendall(post("/detokenize", {"tokens": []}) * 500_000)
    assert resident_mib(gateway) - before < 8
    scheduler.emit(scheduler.submitted(), 0, [100], "length")
    client.settimeout(20)
    answers = replies(client)
    assert [next(answers)[0] for _ in range(1000)] == [200] * 1000
    assert resident_mib(gateway) - before < 8


def test_a_client_that_leaves_with_a_request_pipelined_aborts_the_one_before(scheduler, connect):
    scheduler.will_say([])
    client = connect(post("/v1/completions", {"prompt": [5]}) + LIVE)
    submit = scheduler.submitted()
    client.close()
    scheduler.wait_for_abort(submit)


HOARDED = {
    "idle": b"",
    "in a head": b"GET /li",
    "in a body": head(length=9),
    "refused": head(length=9, key="wrong"),
    "waiting for its key to be looked up": head(key=SECRET_PREFIX + "unknown") * 200,
}


@pytest.mark.parametrize("kind", HOARDED)
def test_more_sockets_than_files_shut_nobody_else_out(gateway, scheduler, connect, kind):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * FILES:
        pytest.skip("This process may not open more files than the gateway.")
    scheduler.will_say([100], finish=None)
    body = b'{"prompt": "Hi"}'
    slow = connect(head("/tokenize", b"Expect: 100-continue\r\n", len(body), OTHER_KEY))
    slow_answers = replies(slow)
    assert next(slow_answers)[0] == 100
    with gateway.stream() as stream:
        next(stream)
        for _ in range(FILES + 50):
            connect(HOARDED[kind])
        assert next(replies(connect(LIVE)))[0] == 200
        scheduler.emit(scheduler.submitted(), 1, [101], "length")
        assert next(stream)["choices"][0]["finish_reason"] == "length"
    slow.sendall(body)
    assert next(slow_answers)[0] == 200
    wait_for(lambda: "over the limit of 128 connections" in gateway.log.read_text(), "a log line")


def test_stalled_bodies_share_a_budget_and_cost_only_their_own_key(gateway, connect):
    before = resident_mib(gateway)
    body = json.dumps({"prompt": "Hi", "user": "a" * 7 * MIB}).encode()
    other = connect(head("/tokenize", length=len(body), key=OTHER_KEY) + body[:-1])
    stalled = [connect(head(length=8 * MIB) + b" " * (8 * MIB - 1)) for _ in range(60)]
    assert error_of(stalled[0]) == (503, "overloaded")
    assert resident_mib(gateway) - before < 200
    other.sendall(body[-1:])
    assert next(replies(other))[0] == 200
    assert next(replies(connect(head("/tokenize", length=len(body)) + body)))[0] == 200


def test_each_wait_on_a_client_has_a_deadline_and_no_wait_on_the_server(smollm2_folder, tmp_path):
    form = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b\r\n'
    form += b'Content-Disposition: form-data; name="file"; filename="f"\r\n\r\n%b\r\n--b--\r\n'
    form %= b"a" * 200_000
    multipart = b"Content-Type: multipart/form-data; boundary=b\r\n"
    with (
        limited_mesh(smollm2_folder, tmp_path / "log", SHORT_DEADLINES) as (gateway, scheduler),
        contextlib.ExitStack() as stack,
    ):
        echoes = {"prompt": [46778] * 8000, "echo": True, "n": 32}
        unread_in_parts = stack.enter_context(connected(gateway, post("/v1/completions", echoes)))
        assert unread_in_parts.recv(12) == b"HTTP/1.1 200"
        scheduler.reset()
        scheduler.will_say([])
        queued, idle, in_head, in_body, dripping, unread, upload = (
            stack.enter_context(connected(gateway, data))
            for data in (
                post("/v1/completions", {"prompt": [5]}),
                b"",
                b"GET /live HTTP/1.1\r\nX: ",
                head(length=MIB) + b" " * (MIB - 1),
                head(length=MIB),
                post("/detokenize", {"tokens": [46778] * 100_000}),
                head("/v1/files", multipart, len(form)),
            )
        )
        for start in range(0, len(form), 4000):  # for 5 s, at 40 kB a second
            upload.sendall(form[start : start + 4000])
            for client in (in_head, dripping):
                if not has_input(client):
                    client.sendall(b"a")
            time.sleep(0.1)
        assert next(replies(upload))[1]["bytes"] == 200_000
        for client in (in_head, in_body, dripping):
            assert error_of(client) == (408, "request_stalled")
        assert idle.recv(1) == b""
        scheduler.emit(scheduler.submitted(), 0, [100], "length")
        assert next(replies(queued))[0] == 200
        assert "stalled" in gateway.log.read_text()
        process = psutil.Process(gateway.process.pid)
        addresses = {client.getsockname() for client in (unread, unread_in_parts)}
        wait_for(lambda: not addresses & {c.raddr for c in process.net_connections()}, "a close")
