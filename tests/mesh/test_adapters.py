"""LoRA adapters on a server with two replicas and two gateways, held to merged weights."""

import json
import shutil

import pytest

from tests.record import ended_request, read
from tests.rig.adapters import write_adapter
from tests.rig.cluster import cluster
from tests.rig.mesh import P
from tests.rig.reference import tensors_of

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    first = write_adapter(folder / "first", tensors_of(0), 7)
    settings = {"enable_lora": True, "max_loras": 1, "lora_modules": f"first={first}"}
    settings |= {"replicas": 2, "api_server_count": 2, "allowed_weight_sources": folder}
    with cluster(folder, chat_template=TEMPLATE, served_model_name="base", **settings) as server:
        yield server


@pytest.fixture
def server(shared):
    with shared.lent():
        yield shared


def load(server, name, seed, path="/v1/load_lora_adapter", **fields):
    folder = write_adapter(server.folder / "trainer", tensors_of(0), seed)
    reply = server.post(path, lora_name=name, lora_path=folder, **fields)
    shutil.rmtree(folder)
    return reply


def models(server):
    return {one["id"]: one["parent"] for one in server.http.get("/v1/models").json()["data"]}


def test_every_api_serves_an_adapter_of_the_command_line(server):
    assert models(server) == {"base": None, "first": "base"}
    output = server.checked(server.start(P, 6, model="first"), adapter=7)
    server.checked(server.start(P, 6))
    options = {"temperature": 0, "ignore_eos": True}
    body = {"input_ids": [P, P], "lora_path": ["first", None]}
    both = server.do("/generate", **body, sampling_params=options | {"max_new_tokens": 6})
    assert ended_request(server, output.id)["adapters"] == ["first"]
    assert read(server, "events", kind="operation")[-1]["message"].endswith("(first) was done.")
    assert both[0]["output_ids"] == output.tokens != both[1]["output_ids"]
    body = {"token_ids": P, "sampling_params": options | {"max_tokens": 6}}
    reply = server.do("/inference/v1/generate", model="first", **body)
    assert (reply["model"], reply["choices"][0]["token_ids"]) == ("first", output.tokens)

    messages = [{"role": "user", "content": "hello"}]
    chats = {
        "/v1/chat/completions": ({"messages": messages, "max_tokens": 40}, "choices", "message"),
        "/v1/responses": ({"input": "hello", "max_output_tokens": 40}, "output", "content"),
        "/v1/messages": ({"messages": messages, "max_tokens": 40}, "content", "text"),
    }
    for path, (body, outer, inner) in chats.items():
        replies = [server.do(path, model=m, temperature=0, **body) for m in ("base:first", "base")]
        assert [reply["model"] for reply in replies] == ["first", "base"]
        assert len({json.dumps([one[inner] for one in reply[outer]]) for reply in replies}) == 2
    assert server.do("/tokenize", model="first", prompt="a")["count"] == 1


def test_a_running_request_finishes_on_its_adapter_and_no_cache_is_cleared(server):
    assert load(server, "policy", 1).status_code == 200
    server.checked(server.start(P, model="policy"), adapter=1)
    epoch = server.status()["epoch"]
    server.do("pause")
    old = server.start(P, 60, model="policy")
    with server.in_mid_stream(old):
        server.post("pause", timeout=0.01)
    assert load(server, "policy", 2).json()["error"]["code"] == "already_loaded"
    assert load(server, "policy", 2, load_inplace=True).status_code == 200
    new = server.start(P, 8, model="policy")
    assert server.do("/unload_lora_adapter", lora_name="policy")["success"]
    assert not old.ended.done()
    server.do("resume")
    assert server.checked(old, adapter=1).cached > 0 and server.checked(new, adapter=2).cached == 0
    assert server.status()["epoch"] == epoch and "policy" not in models(server)
    assert server.post("/v1/completions", model="policy", prompt=P).status_code == 404


def test_a_refused_load_changes_nothing_on_any_replica(server, tmp_path):
    def refusal(name, path):
        reply = server.post(
            "/v1/load_lora_adapter", lora_name=name, lora_path=path, load_inplace=True
        )
        return reply.status_code, reply.json()["error"]["code"]

    assert refusal("first", write_adapter(tmp_path, tensors_of(0), 1)) == (403, "forbidden")
    assert refusal("first", server.folder / "absent") == (404, "bad_adapter")
    assert refusal("base", server.folder / "first")[0] == 400
    assert server.post("/v1/unload_lora_adapter", lora_name="absent").status_code == 404
    own = server.folder / "adapters" / "replica-1"
    aside = own.rename(server.folder / "aside")
    own.touch()  # so one replica cannot make its copy
    reply = load(server, "first", 3, "/load_lora_adapter")
    own.unlink()
    aside.rename(own)
    assert reply.status_code == 400 and "cannot be copied" in reply.json()["error_message"]
    for output in [server.start([n, *P], model="first") for n in range(3, 7)]:
        server.checked(output, adapter=7)


def test_an_adapter_outlives_its_folder_and_a_worker_and_its_streams_fail_over(server):
    assert load(server, "kept", 4).status_code == 200
    server.do("pause")
    stream = server.start(P, 80, model="kept")
    with server.in_mid_stream(stream) as replica:
        shutil.rmtree(server.folder / "adapters" / f"replica-{replica}")  # its sibling has a copy
        server.part(replica, "worker").kill()
    server.checked(stream, adapter=4)
    server.wait_until_whole()
    for output in [server.start([n, *P], 40, model="kept") for n in range(3, 7)]:
        server.checked(output, adapter=4)
    assert len(list((server.folder / "adapters" / f"replica-{replica}").iterdir())) == 2
    server.do("/v1/unload_lora_adapter", lora_name="kept")
