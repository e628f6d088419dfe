"""A gateway as it is deployed: with TLS, a root path, CORS, two keys, and proxies' patience."""

import contextlib
import gzip
import json
import re
import socket
import ssl
import subprocess
import sys

import httpx
import pytest

from sluice.services.gateway.http.connections import Connections
from sluice.services.gateway.http.limits import MAX_BODY_BYTES
from sluice.services.gateway.http.tls import protocol_for
from sluice.shared.errors import SluiceError
from sluice.shared.local_gateway import status_of
from sluice.shared.protocol.messages import Output, Refusal
from sluice.shared.settings import Settings
from tests.services.gateway import stand_in
from tests.services.gateway.http.test_connections import FILES, SET_UP
from tests.support import need_program, running_redis

ROOT, PAGE, COMMENT = "/llm", "https://app.example", ": keep-alive"
SHORT_SILENCE = "limits.SILENCE_SECONDS = 0.15\n"
BODY = json.dumps({"prompt": [5, 6]}).encode()
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
STREAMS = {
    "/v1/completions": {"prompt": [5, 6]},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT | {"max_tokens": 2},
    "/generate": {"input_ids": [5, 6]},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {}},
}


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate with its key, which is the client's and the authority's too."""
    path = str(tmp_path_factory.mktemp("tls") / "both.pem")
    command = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run([need_program("openssl"), *command.split(), *more], check=True)
    return path


@pytest.fixture(scope="module")
def certified(pem):
    context = ssl.create_default_context(cafile=pem)
    context.load_cert_chain(pem)
    return context


@pytest.fixture(scope="module")
def mesh(smollm2_folder, pem, certified, tmp_path_factory):
    class TlsGateway(stand_in.Gateway):
        def __init__(self, process, port):
            super().__init__(process, port)
            self.url, key = f"https://127.0.0.1:{port}", {"Authorization": "Bearer one"}
            self.http = httpx.Client(
                base_url=self.url + ROOT, headers=key, verify=certified, timeout=30, trust_env=False
            )

    settings = {"ssl_certfile": pem, "ssl_ca_certs": pem, "ssl_cert_reqs": 2, "root_path": ROOT}
    settings |= {"api_key": '["one", "two"]', "admin_key": "root", "allowed_origins": [PAGE]}
    log = tmp_path_factory.mktemp("gateway") / "log"
    with pytest.MonkeyPatch.context() as patch, running_redis() as url:
        main = SET_UP.format(log=str(log)) + SHORT_SILENCE + stand_in.GATEWAY_MAIN
        patch.setattr(stand_in, "GATEWAY_MAIN", main)
        patch.setattr(stand_in, "Gateway", TlsGateway)
        with (
            stand_in.Scheduler(url) as scheduler,
            stand_in.running_gateway(smollm2_folder, url, **settings) as gateway,
        ):
            gateway.wait_until("/ready", 200)
            yield gateway, scheduler
    assert "Traceback" not in log.read_text()


@contextlib.contextmanager
def lines_of(gateway, path, **fields):
    with gateway.http.stream("POST", path, json=STREAMS[path] | fields | {"stream": True}) as reply:
        assert reply.status_code == 200
        assert reply.headers["content-type"].startswith("text/event-stream")
        yield filter(None, reply.iter_lines())


def wait_for_comments(lines):
    for _ in range(2):
        assert COMMENT in lines


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_gets_comments_before_acceptance_after_it_and_between_tokens(
    gateway, scheduler, path
):
    scheduler.script = lambda submit: None
    with lines_of(gateway, path) as lines:
        wait_for_comments(lines)
        scheduler.accept(submit := scheduler.submitted())
        scheduler.emit(submit, 0, [100])
        assert any(line.startswith("data: ") for line in lines)
        wait_for_comments(lines)
        scheduler.emit(submit, 1, [101], "length")
        rest = [line for line in lines if line != COMMENT]
    assert re.search("length|max_tokens|max_output_tokens", "".join(rest))


def test_a_refusal_after_the_stream_has_opened_is_an_event(gateway, scheduler):
    scheduler.script = lambda submit: None
    with lines_of(gateway, "/v1/completions") as lines:
        wait_for_comments(lines)
        submit = scheduler.submitted()
        scheduler.send(submit, Output(refused=[Refusal(submit.request, "queue_full", "Full.")]))
        error, done = stand_in.events(lines)
    assert (error["error"]["code"], done) == ("queue_full", "[DONE]")


@pytest.mark.parametrize(("copies", "per_delta"), [(1, 1), (1, 100), (600, 8000)])
def test_no_character_that_ends_a_line_is_bare_in_a_stream(
    gateway, scheduler, encode, copies, per_delta
):
    text = "a\u2028b\u2029c\x85d\x0b\x0c\x1c\r" * copies
    scheduler.will_say(encode(text)[:8000], per_delta=per_delta)
    with lines_of(gateway, "/v1/completions", max_tokens=8000, logprobs=1) as lines:
        *chunks, _ = stand_in.events(lines)
    said = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert said == gateway.complete(max_tokens=8000).json()["choices"][0]["text"]
    assert said.startswith("a\u2028b\u2029c\x85d")


def post_encoded(gateway, data, encoding, path="/v1/completions"):
    headers = {"Content-Encoding": encoding, "Content-Type": "multipart/form-data; boundary=x"}
    return gateway.http.post(path, content=data, headers=headers)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (gzip.compress(BODY), "gzip"),
        (gzip.compress(BODY[:5]) + gzip.compress(BODY[5:]), "X-GZIP"),
        (gzip.compress(BODY + b" " * 2**18, compresslevel=0), "gzip"),
        (BODY, "identity"),
    ],
    ids=["gzip", "two members", "long", "identity"],
)
def test_a_gzip_body_is_served(gateway, scheduler, data, encoding):
    assert post_encoded(gateway, data, encoding).status_code == 200
    assert scheduler.submitted().prompt == [5, 6]


@pytest.mark.parametrize(
    ("data", "encoding", "status", "word"),
    [
        (gzip.compress(b" " * (MAX_BODY_BYTES + 1)), "gzip", 413, "limit"),
        (gzip.compress(BODY)[:-4], "gzip", 400, "cut short"),
        (gzip.compress(b"") * 100, "gzip", 400, "members"),
        (BODY, "gzip", 400, "not valid gzip"),
        (BODY, "zstd", 415, "zstd"),
        (BODY, "gzip, br", 415, "gzip, br"),
    ],
    ids=["bomb", "cut", "members", "plain", "zstd", "two"],
)
def test_a_body_that_cannot_be_inflated_is_refused_by_name(gateway, data, encoding, status, word):
    reply = post_encoded(gateway, data, encoding)
    assert reply.status_code == status and word in reply.json()["error"]["message"]


def test_a_compressed_upload_is_refused_by_name(gateway):
    reply = post_encoded(gateway, gzip.compress(b"x"), "gzip", "/v1/files")
    assert reply.status_code == 415 and "gzip" in reply.text


@pytest.mark.parametrize("root", ["", ROOT])
@pytest.mark.parametrize("slash", ["", "/"])
def test_routes_and_guards_are_the_same_with_a_root_path_or_a_slash(gateway, root, slash):
    def status(path, key, method="GET", **more):
        url, headers = gateway.url + root + path + slash, {"Authorization": f"Bearer {key}"}
        return gateway.http.request(method, url, headers=headers, **more).status_code

    assert status("/v1/completions", "two", "POST", content=BODY) == 200
    assert status("/v1/completions", "three", "POST", content=BODY) == 401
    assert status("/v1/models/smol", "one") == status("/v1/files", "one") == 200
    assert status("/health", "none") == status("/admin/operations", "root") == 200
    assert status("/admin/operations", "one") == status("/pause", "one", "POST") == 403


@pytest.mark.parametrize("page", ["/docs", "/console"])
def test_a_page_and_all_that_it_loads_are_under_the_root_path(gateway, page):
    stranger = {"Authorization": ""}
    assert "//" not in gateway.http.get(f"{page}/").headers["location"]
    reply = gateway.http.get(f"{page}/", headers=stranger, follow_redirects=True)
    assert reply.url.path == ROOT + page
    links = re.findall(r"""(?:src=|<link [^>]*href=|url: )["']([^"']+)""", reply.text)
    assert len(links) >= 3
    for url in map(reply.url.join, links):
        assert str(url).startswith(gateway.url + ROOT)
        assert gateway.http.get(url, headers=stranger).status_code == 200
    assert gateway.http.get("/openapi.json").json()["servers"] == [{"url": ROOT}]


def test_only_an_allowed_origins_pages_may_call_and_never_an_admin_route(gateway):
    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
        headers = asked | {"Origin": origin, "Authorization": ""}
        return gateway.http.options("/v1/completions", headers=headers)

    allowed = "access-control-allow-origin"
    assert preflight(PAGE).raise_for_status().headers[allowed] == PAGE
    assert allowed not in preflight("https://other.example").headers
    for key, status in (("one", 200), ("wrong", 401)):
        headers = {"Origin": PAGE, "Authorization": f"Bearer {key}"}
        body = {"prompt": [5], "stream": True}
        reply = gateway.http.post("/v1/completions", json=body, headers=headers)
        assert (reply.status_code, reply.headers[allowed]) == (status, PAGE)
    headers = {"Origin": PAGE, "Authorization": "Bearer root"}
    assert gateway.http.get("/admin/operations", headers=headers).status_code == 403


def test_with_no_client_certificate_only_this_machines_probes_pass(gateway, pem):
    settings = Settings(model="unused", ssl_certfile=pem)
    for path, status in (("/health", 200), ("/live", 200), ("/metrics", 403), ("/v1/models", 403)):
        assert status_of(settings, "127.0.0.1", gateway.port, path, 30) == status
    with pytest.raises(httpx.TransportError):
        gateway.http.get(f"http://127.0.0.1:{gateway.port}/live")


def test_sockets_that_never_shake_hands_keep_no_one_out(gateway, certified):
    with contextlib.ExitStack() as stack:
        for _ in range(FILES + 50):
            stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
        url = f"{gateway.url}/live"
        assert httpx.get(url, verify=certified, trust_env=False, timeout=15).status_code == 200


def test_a_connections_limits_hold_under_tls(gateway):
    assert gateway.http.get("/live", headers={"X-Long": "x" * 2**17}).status_code == 431


def test_the_command_line_says_how_to_trust_a_certificate(gateway):
    code = "from sluice.services.cli.main import main; main()"
    command = [sys.executable, "-c", code, "admin", "status", "--url", gateway.url + ROOT]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode and "SSL_CERT_FILE" in done.stderr


@pytest.mark.parametrize("field", ["ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_ciphers"])
def test_a_tls_setting_that_cannot_be_used_is_named(pem, field):
    settings = Settings(model="unused", **{"ssl_certfile": pem, field: "missing"})
    with pytest.raises(SluiceError, match="--" + field.replace("_", "-")):
        protocol_for(settings, Connections(1))
