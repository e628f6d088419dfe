"""Keys, trusted networks, origins and weight sources."""

import socket
from types import SimpleNamespace

import httpx
import pytest
from starlette.datastructures import Headers

from sluice.services.gateway.admin.mount import FAMILIES
from sluice.services.gateway.admin.weight_sources import allowed_source
from sluice.services.gateway.auth import OPEN_PATHS, AdminGuard
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.tenants.keyring import Keyring
from sluice.shared.errors import SluiceError
from sluice.shared.settings import Settings
from tests.rig.client import Client
from tests.rig.mesh import variables
from tests.rig.reference import write_checkpoint
from tests.server import serving

ROUTES = [(r.method, r.path) for family in FAMILIES for r in family(None, None).routes()]
KEYS = {"api_key": "user", "admin_key": "root"}
TRUSTING = KEYS | {"admin_trusted_networks": "10.1.0.0/16, fd00::/8"}
NO_STORED_KEYS = SimpleNamespace(version=tuple, all=list, needs_key=bool)


def verdict(settings=None, bound="127.0.0.1", peer="127.0.0.1", key=None, **headers):
    """Judges a call that is only described: nothing is sent anywhere."""
    headers = {"host": "localhost:8000"} | {k.replace("_", "-"): v for k, v in headers.items()}
    headers |= {"authorization": f"bearer {key}"} if key else {}
    settings = Settings(model="unused", **settings or {})
    guard = AdminGuard(settings, bound, Keyring(settings, NO_STORED_KEYS))
    refusal = guard.refusal(Headers(headers), peer)
    return refusal.status if refusal else 200


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ({}, 200),
        ({"bound": "::1", "peer": "::1", "host": "[::1]:8000"}, 200),
        ({"host": f"{socket.gethostname()}:8000"}, 200),
        ({"origin": "http://localhost:8000"}, 200),
        ({"bound": "0.0.0.0"}, 403),
        ({"origin": "http://localhost:9000"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example:8000", "origin": "http://rebound.example:8000"}, 403),
        ({"host": "localhost.example"}, 403),
        ({"host": "203.0.113.7"}, 403),
        ({"host": "["}, 403),
        ({"settings": {"api_key": "user"}}, 403),
        ({"settings": {"api_key": "user"}, "key": "user"}, 403),
        ({"settings": KEYS}, 401),
        ({"settings": KEYS, "key": "roo"}, 401),
        ({"settings": KEYS, "key": "user"}, 403),
        ({"settings": KEYS, "key": "root", "bound": "::", "host": "proxy.example"}, 200),
        ({"settings": KEYS, "key": "root", "origin": "https://page.example"}, 403),
        ({"settings": TRUSTING, "peer": "10.1.2.3"}, 200),
        ({"settings": TRUSTING, "peer": "::ffff:10.1.2.3"}, 200),
        ({"settings": TRUSTING, "peer": "fd00::5"}, 200),
        ({"settings": TRUSTING, "peer": "10.1.2.3", "host": "rebound.example"}, 403),
        ({"settings": TRUSTING, "peer": "10.2.0.1", "x_forwarded_for": "10.1.2.3"}, 401),
    ],
)
def test_who_may_use_admin_routes(call, status):
    assert verdict(**call) == status


@pytest.mark.parametrize(
    "settings", [{"api_key": "same", "admin_key": "same"}, {"api_key": ""}, {"admin_key": "a\n"}]
)
def test_keys_that_could_not_work_are_refused_at_the_start(settings):
    with pytest.raises(SluiceError, match="-key"):
        Settings(model="unused", **settings)


def test_a_weight_source_must_lie_within_an_allowed_one(tmp_path):
    (inside := tmp_path / "runs" / "step 1").mkdir(parents=True)
    (tmp_path / "runs" / "link").symlink_to(tmp_path)
    rules = f"{tmp_path / 'runs'}, my-org/*"
    assert allowed_source(str(inside), rules, "model") == str(inside)
    assert allowed_source("my-org/model", rules, "model") == "my-org/model"
    outside = [inside / ".." / "..", tmp_path / "runs" / "link", tmp_path / "runs-2"]
    for name in [*outside, "other/model", "my-org/../../model"]:
        with pytest.raises(ApiError, match="allowed-weight-sources"):
            allowed_source(str(name), rules, "model")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("guarded"), 0)
    settings = KEYS | {"allowed_weight_sources": folder, "admin_trusted_networks": "127.0.0.2"}
    with serving(folder, env=variables(**settings)) as server:
        server.folder = folder
        yield server


def test_every_admin_route_and_alias_is_guarded_and_none_changed_anything(server):
    nobody, user, admin = (Client(server.url, key) for key in (None, "user", "root"))
    foreign = {"Origin": "https://page.example"}
    for method, path in ROUTES:
        replies = [client.http.request(method, path) for client in (nobody, user)]
        replies.append(admin.http.request(method, path, headers=foreign))
        assert [reply.status_code for reply in replies] == [401, 403, 403], path
        admin.http.get(path)
    assert admin.http.get("/admin/operations").json() == {"operations": []}


def test_every_other_route_needs_a_key_but_the_probes(server):
    nobody = Client(server.url).http
    for path, methods in nobody.get("/openapi.json").json()["paths"].items():
        for method in methods:
            status = nobody.request(method, path).status_code
            assert status == (200 if path in OPEN_PATHS else 401), path
    for key in ("user", "root"):
        assert len(Client(server.url, key).generate([5, 6]).tokens) == 4


def test_a_trusted_peer_is_known_by_its_socket_and_gets_admin_alone(server):
    transport = httpx.HTTPTransport(local_address="127.0.0.2")
    with httpx.Client(base_url=server.url, transport=transport, trust_env=False) as trusted:
        assert [trusted.get(path).status_code for path in ("/is_paused", "/v1/models")] == [
            200,
            401,
        ]
    claims = {"X-Forwarded-For": "127.0.0.2", "Forwarded": "for=127.0.0.2"}
    assert Client(server.url).http.get("/is_paused", headers=claims).status_code == 401


def test_each_update_route_keeps_to_the_allowed_sources(server, tmp_path):
    admin, outside = Client(server.url, "root"), write_checkpoint(tmp_path, 1)
    for path, field in [
        ("weights", "model"),
        ("/update_weights", "weight_dir"),
        ("/update_weights_from_disk", "model_path"),
    ]:
        assert "allowed-weight-sources" in admin.post(path, **{field: outside}).text
        admin.do(path, **{field: server.folder})


def test_pushes_are_refused_unless_the_allowed_sources_list_them(server):
    admin = Client(server.url, "root")
    place = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    prime = {"host": "127.0.0.1", "port": 1, "rank_offset": 0, "inference_world_size": 1}
    bucket = {"names": ["a"], "shapes": [[1]], "dtypes": ["float32"], "dtype_names": ["float32"]}
    for path, body in {
        "/init_weights_update_group": place,
        "/begin_weight_update": {},
        "/update_weights_from_distributed": bucket,
        "/update_weights_from_tensor": {"serialized_named_tensors": [""]},
        "/init_weight_transfer_engine": {"init_info": place},
        "/start_weight_update": {},
        "/update_weights": {"update_info": bucket},
        "/init_broadcaster": prime,
        "/collective_rpc": {"method": "skyrl_start_weight_update"},
    }.items():
        reply = admin.post(path, **body)
        assert reply.status_code == 403 and "allowed-weight-sources" in reply.text, path


def test_no_key_is_in_the_log_or_in_the_servers_description(server):
    description = Client(server.url, "root").http.get("/server_info").raise_for_status().text
    assert '"user"' not in description and '"root"' not in description
    assert "Bearer" not in server.log()
