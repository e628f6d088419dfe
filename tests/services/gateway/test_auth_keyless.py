"""What a caller with no key may do: by the server's address, its keys, and Host and Origin."""

import asyncio
import socket

import httpx
import pytest

from sluice.services.gateway.admin.mount import add_admin
from sluice.services.gateway.auth import AdminGuard, KeyGuard
from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.http.openapi import Api
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.keyring import Keyring
from sluice.services.gateway.tenants.tenants import Tenants
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.support import running_redis

PATHS = ["/v1/models", "/v1/files", "/v1/files/a/content", "/v1/batches", "/metrics", "/console"]
PROXY = {"allowed_hosts": "LLM.example, *.lab.example"}


@pytest.fixture(scope="module")
def get(tmp_path_factory):
    """Calls a guarded app within this process. Past the guard, every path answers 200."""
    base = {"model": "unused", "data_dir": tmp_path_factory.mktemp("keyless")}
    engine = open_database(Settings(**base))

    def get(paths, bound="127.0.0.1", peer="127.0.0.1", headers=None, **given):
        app, settings = Api(), Settings(**base, **given, redis_url=url)
        tenants = Tenants(settings, engine)
        guard = AdminGuard(settings, bound, tenants.keyring)
        admin_paths = add_admin(app, None, None, None, settings, guard)
        app.get("/{rest:path}")(lambda rest: {})
        guarded = KeyGuard(app, settings, bound, admin_paths, tenants)

        async def call():
            transport, own = httpx.ASGITransport(guarded, client=(peer, 1)), "http://localhost:8000"
            async with httpx.AsyncClient(transport=transport, base_url=own) as http:
                return [await http.get(path, headers=headers) for path in paths]

        return asyncio.run(call())

    with running_redis() as url:
        yield get
    engine.dispose()


@pytest.mark.parametrize("settings", [{}, {"admin_key": "root"}, PROXY], ids=str)
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:8000"},
        {"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"},
        {"Host": "localhost.example", "Authorization": "Bearer guess"},
        {"Host": "llm.example.net"},
        {"Origin": "https://page.example"},
        {"Origin": "http://localhost:9000"},
        {"Origin": "https://llm.example:9000"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_a_web_page_gets_nothing_from_a_keyless_loopback_server(get, settings, headers):
    for reply in get([*PATHS, "/admin/status"], headers=headers, **settings):
        assert reply.status_code == 403 and "--allowed-hosts" in reply.text, reply.url


@pytest.mark.parametrize(
    "call",
    [
        {"headers": {"Host": "127.0.0.1:8000", "Origin": "http://127.0.0.1:8000"}},
        {"headers": {"Host": "[::1]:8000"}, "bound": "::1"},
        {"headers": {"Host": "0.0.0.0:8000"}},
        {"headers": {"Host": f"{socket.gethostname()}:8000"}},
        {"headers": {"Host": "llm.example:8443", "Origin": "https://llm.example:8443"}} | PROXY,
        {"headers": {"Origin": "https://llm.example"}} | PROXY,
        {"headers": {"Host": "a.lab.example"}} | PROXY,
        {"headers": {"Host": "any.example", "Authorization": "Bearer k"}, "api_key": "k"},
        {"headers": {"Host": "any.example", "Authorization": "Bearer k"}, "admin_key": "k"},
    ],
    ids=str,
)
def test_its_own_names_allowed_ones_and_callers_with_a_key_are_served(get, call):
    assert [reply.status_code for reply in get(PATHS, **call)] == [200] * len(PATHS)


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ({"admin_key": "root"}, 401),
        ({"admin_key": "root", "peer": "192.0.2.7"}, 401),
        ({"admin_key": "root", "headers": {"Authorization": "Bearer root"}}, 200),
        ({"peer": "192.0.2.7"}, 403),
        ({"headers": {"Host": "rebound.example"}}, 403),
        ({}, 200),
    ],
    ids=str,
)
def test_on_a_public_address_strangers_get_inference_and_no_files(get, call, status):
    statuses = [reply.status_code for reply in get(PATHS, "0.0.0.0", **call)]
    assert statuses == [200, status, status, status, 200, 200]


@pytest.mark.parametrize(
    ("origins", "storage"), [(["https://page.example"], 200), (["*"], 403)], ids=str
)
def test_an_allowed_origin_gets_inference_files_only_by_name_and_no_admin(get, origins, storage):
    paths = ["/v1/models", "/v1/files", "/admin/status"]
    page = {"Origin": "https://page.example"}
    replies = get(paths, headers=page, allowed_origins=origins)
    assert [reply.status_code for reply in replies] == [200, storage, 403]
    rebound = get(paths, headers=page | {"Host": "page.example"}, allowed_origins=origins)
    assert [reply.status_code for reply in rebound] == [403] * 3


@pytest.mark.parametrize("hosts", ["https://llm.example", "a.example b.example"])
def test_an_allowed_host_that_could_never_match_is_refused(hosts):
    with pytest.raises(ValueError, match="with no scheme"):
        Settings(model="unused", allowed_hosts=hosts)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_forgetting_the_last_key_opens_nothing_until_the_operator_does(database, request, tmp_path):
    url = request.getfixturevalue("postgres_url") if database == "postgresql" else None
    settings = Settings(model="unused", data_dir=tmp_path, database_url=url)
    keys = KeyStore(engine := open_database(settings))

    def doors():
        ring = Keyring(settings, keys)
        refusal = AdminGuard(settings, "::1", ring).refusal({"host": "localhost"}, "::1")
        return asyncio.run(ring.identify(b"")) is not None, refusal is None

    assert doors() == (True, True)
    for name in ("alice", "bob"):
        keys.forget(keys.revoke(keys.create(name)[0].id).id)
        assert doors() == (False, False)
        shut = keys.version()
        keys.open()
        assert doors() == (True, True) and keys.version() != shut
    keys.create("carol")
    with pytest.raises(SluiceError, match="carol"):
        keys.open()
    assert doors() == (False, False)
    engine.dispose()
