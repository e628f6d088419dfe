"""What one key can reach: every route of the running app is tried."""

import json
import re

import pytest

from sluice.services.gateway.admin.aliases.server_info import ServerInfoRoutes
from sluice.services.gateway.admin.mount import FAMILIES
from sluice.services.gateway.admin.record import RecordRoutes
from tests.mesh.tenants.support import COMPLETIONS, request_line

# Written out, so that opening a route to strangers, or to keys, takes a change here too.
PUBLIC = {"/live", "/health", "/health_generate", "/ready", "/metrics", "/docs", "/openapi.json"}
PUBLIC_PREFIXES = ("/console", "/docs/")
FOR_KEYS = {
    *("/v1/completions", "/v1/chat/completions", "/generate", "/inference/v1/generate"),
    *("/v1/messages", "/v1/messages/count_tokens", "/skyrl/v1/generate"),
    *("/v1/embeddings", "/classify"),
    *("/tokenize", "/detokenize", "/tokenizer_info", "/v1/models", "/v1/loads", "/version"),
}
FOR_KEYS_PREFIXES = ("/v1/models/", "/v1/files", "/v1/batches", "/v1/audio/", "/v1/responses")
PROMPT = list(range(300, 364))
CACHED = 48


@pytest.fixture(scope="module")
def routes(fleet):
    found = [tuple(route) for route in json.loads((fleet.folder / "routes.json").read_text())]
    described = fleet.using(None).http.get("/openapi.json").json()["paths"]
    assert {(m.upper(), path) for path, methods in described.items() for m in methods} < set(found)
    return found


def kind_of(path):
    """Whatever is not listed above must be an admin route."""
    if path in PUBLIC or path.startswith(PUBLIC_PREFIXES):
        return "public"
    return "key" if path in FOR_KEYS or path.startswith(FOR_KEYS_PREFIXES) else "admin"


def fill(path, value="x"):
    return re.sub(r"{\w+}", value, path)


def test_a_stranger_reaches_only_public_routes_and_no_key_reaches_an_admin_route(fleet, routes):
    (holder, _), (revoked, _) = fleet.new_key(), fleet.new_key()
    fleet.keys.revoke(revoked.id)
    holder.http.get("/version").raise_for_status()  # an unknown key makes the gateway read them
    strangers = [fleet.using(None), fleet.using("wrong"), fleet.using(holder.key + "0"), revoked]
    keyed, admin = [holder, fleet.using("flag")], fleet.using("root")
    before = admin.http.get("/admin/operations").json()
    for method, path in routes:

        def status(client, method=method, path=path, **options):
            return client.http.request(method, fill(path), **options).status_code

        if kind_of(path) == "public":
            assert method in ("GET", "HEAD") and status(strangers[0]) in (200, 404), path
            continue
        assert {status(client) for client in strangers} == {401}, (method, path)
        if kind_of(path) == "admin":
            assert {status(client) for client in keyed} == {403}, (method, path)
            assert status(admin, headers={"Origin": "https://page.example"}) == 403, path
            assert status(admin, "GET") < 500, path
        else:
            assert {status(c) for c in (*keyed, admin)} <= {200, 400, 404}, (method, path)
    assert admin.http.get("/admin/operations").json() == before
    families = [RecordRoutes(None), ServerInfoRoutes(None, None, None)]
    families += [family(None, None) for family in FAMILIES]
    guarded = {(route.method, route.path) for family in families for route in family.routes()}
    assert guarded == {(m, path) for m, path in routes if kind_of(path) == "admin" and m != "HEAD"}


def test_no_route_shows_or_changes_another_keys_files_or_batches(fleet, routes):
    (alice, _), (bob, _) = fleet.new_key(), fleet.new_key()
    lines = [request_line("private-id", prompt=[5], max_tokens=1), "bad"]
    done = alice.wait(alice.start(lines, metadata={"note": "private-note"}))
    fleet.admin.do("pause")
    try:
        running = alice.wait(alice.start(lines), lambda now: now.request_counts.failed)
        ids = [done.id, running.id, done.input_file_id, done.output_file_id, done.error_file_id]

        def all_of_hers():
            return [alice.http.get(path).text for path in ("/v1/files", "/v1/batches")]

        before = all_of_hers()
        assert all(id in str(before) for id in ids)
        for other in (bob, fleet.using("flag"), fleet.using("root")):
            for method, path in routes:
                if "{" not in path and method == "GET":
                    text = other.http.get(path).text
                    if (other.key, path) == ("root", "/admin/requests"):  # it names a line's batch
                        text = text.replace(done.id, "").replace(running.id, "")
                    assert not any(word in text for word in (*ids, "private-")), path
                for id in ids if "{" in path and kind_of(path) == "key" else ():
                    never = id[:-4] + "0000"
                    hers, none = (other.http.request(method, fill(path, i)) for i in (id, never))
                    assert hers.status_code == 404, (method, path)
                    assert hers.text.replace(id, never) == none.text
            body = {"input_file_id": done.input_file_id, "endpoint": COMPLETIONS}
            assert other.http.post("/v1/batches", json=body).status_code == 404
        assert all_of_hers() == before
    finally:
        fleet.admin.do("resume")
    assert alice.wait(running).status == "completed"


def test_a_prefix_is_cached_for_its_own_key_alone_by_any_route_and_gateway(fleet):
    def cached_by_each_route(client):
        words, few = " ".join(f"w{token}" for token in PROMPT), {"max_tokens": 1}
        for path, body in [
            ("/v1/completions", {"prompt": PROMPT} | few),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": words}]} | few),
            ("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": few}),
            ("/generate", {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 1}}),
        ]:
            reply = client.http.post(path, json=body | {"cache_salt": path}).raise_for_status()
            yield int(re.search(r'"cached_tokens":(\d+)', reply.text)[1]) > 0
        line = request_line(0, prompt=PROMPT, cache_salt="batch", **few)
        yield client.wait(client.start([line])).usage.input_tokens_details.cached_tokens > 0

    flags = [[fleet.using(key, gateway) for gateway in (0, 1)] for key in ("flag", "root")]
    for first, second in (fleet.new_key(), fleet.new_key(), *flags):
        assert list(cached_by_each_route(first)) == [False] * 5
        assert list(cached_by_each_route(second)) == [True] * 5


def test_a_salt_cannot_spell_another_key_and_still_divides_ones_own_cache(fleet):
    alice, _ = fleet.new_key()
    prompt = PROMPT[::-1]
    assert [alice.cached(prompt), alice.cached(prompt)] == [0, CACHED]
    assert alice.cached(prompt, cache_salt="other") == 0
    (key,) = (key for key in fleet.keys.all() if key.id == alice.id)
    for guess in ("", key.id, key.name, key.digest):
        assert fleet.using("flag").cached(prompt, cache_salt=guess) == 0


def test_a_trailing_slash_leads_a_stranger_to_the_console(fleet):
    stranger = fleet.using(None).http
    assert stranger.get("/v1/models/").status_code == 401
    reply = stranger.get("/console/", follow_redirects=True)
    assert (reply.status_code, reply.url.path) == (200, "/console")
