"""The Messages API as Anthropic's SDK sees it, given the exact tokens."""

import json
import uuid

import anthropic
import pydantic
import pytest

from sluice.services.gateway.db.engine import open_database
from sluice.services.gateway.http.limits import MAX_BODY_BYTES
from sluice.services.gateway.tenants.key_store import KeyStore
from sluice.services.gateway.tenants.usage import report
from sluice.shared.protocol.messages import Output, Refusal
from sluice.shared.settings import Settings
from tests.mesh.tenants.support import total_of
from tests.observed.support import new_caller
from tests.otlp import running_collector
from tests.services.gateway.agent_site import EOS, running_agent_site, tool_call
from tests.services.gateway.api.test_tools import CALLS
from tests.services.gateway.stand_in import CAPACITY, MODEL
from tests.support import wait_for

KEY, PATH = "one", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
ASK = {"model": MODEL, "max_tokens": 500, "messages": [HI]}
SCHEMA = {"type": "object", "properties": {"a": {"type": "object"}}}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("f", "g")]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def site(smollm2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    database = f"sqlite:///{folder / 'keys.db'}"
    with running_collector() as collector:
        settings = {"api_key": KEY, "database_url": database, "otlp_traces_endpoint": collector.url}
        with running_agent_site(smollm2_folder, folder, **settings) as site:
            gateway = site.gateway
            gateway.http.headers["x-api-key"] = KEY
            gateway.collector = collector
            gateway.engine = open_database(Settings(model="m", database_url=database))
            yield site
            gateway.engine.dispose()


@pytest.fixture(scope="module")
def mesh(site):
    return site.gateway, site.scheduler


@pytest.fixture(scope="module")
def encode(site):
    return site.encode


@pytest.fixture
def client(gateway):
    url = str(gateway.http.base_url)
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=30) as client:
        yield client


@pytest.fixture
def say(scheduler, encode):
    def say(text, finish="stop", per_delta=1):
        tokens = encode(text) + [EOS] * (finish == "stop")
        scheduler.will_say(tokens, finish, per_delta)
        return tokens

    return say


@pytest.fixture
def prompt_of(site, gateway, scheduler):
    def prompt_of(**fields):
        gateway.http.post(PATH, json=ASK | fields).raise_for_status()
        tokens = scheduler.submits[-1].prompt
        counted = gateway.http.post(f"{PATH}/count_tokens", json={"messages": [HI]} | fields)
        assert counted.json() == {"input_tokens": len(tokens)}
        return site.prompt()

    return prompt_of


def ask(client, stream, **fields):
    if not stream:
        return client.messages.create(**ASK | fields)
    with client.messages.stream(**ASK | fields) as events:
        return events.get_final_message()


def parts_of(message):
    """Each block's text, or its tool's name and input."""
    return [
        (b.name, b.input) if b.type == "tool_use" else {b.type: getattr(b, b.type)}
        for b in message.content
    ]


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def error_of(reply, status, kind):
    found = reply.json()
    assert (reply.status_code, found["type"], found["error"]["type"]) == (status, "error", kind)
    return found["error"]["message"]


@BOTH_WAYS
@pytest.mark.parametrize("per_delta", [1, 3, 1000])
def test_a_reply_has_thinking_text_calls_and_usage(client, scheduler, say, stream, per_delta):
    tokens = say(f"<think>\nHm.\n</think>\n\nOn it.\n{CALLS}", per_delta=per_delta)
    message = ask(client, stream, tools=TOOLS)
    calls = [("f", {"a": {"b": ["🦊"]}}), ("g", {})]
    assert parts_of(message) == [{"thinking": "Hm."}, {"text": "On it."}, *calls]
    assert message.id.startswith("msg_") and message.content[0].signature
    assert (message.role, message.model, message.stop_reason) == ("assistant", MODEL, "tool_use")
    assert message.content[2].id != message.content[3].id
    prompt, usage = len(scheduler.submitted().prompt), message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (prompt % 16, prompt // 16 * 16)
    assert (usage.cache_creation_input_tokens, usage.output_tokens) == (0, len(tokens))


def test_each_token_is_an_event_of_the_one_open_block(gateway, scheduler, encode):
    scheduler.script, lines = scheduler.accept, []
    body = ASK | {"stream": True, "tools": TOOLS}
    with gateway.http.stream("POST", f"{PATH}?beta=true", json=body) as reply:
        submit, coming, position = scheduler.submitted(), reply.iter_lines(), 0
        call = '<tool_call>{"name": "f", "arguments": {"a'
        for piece, last in [
            ("<think>Hm", "Hm"),
            ("</think>So", "So"),
            (call, '{\\"a'),
            ('": ', ":"),
        ]:
            scheduler.emit(submit, position, tokens := encode(piece))
            position += len(tokens)
            while not (lines and "delta" in lines[-1] and last in lines[-1].rpartition('":"')[2]):
                lines.append(next(coming))
            lines.append(next(coming))
        scheduler.emit(submit, position, [*encode("1}}</tool_call>Done."), EOS], "stop")
        lines = [line for line in [*lines, *coming] if line and not line.startswith(":")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event['type']}" for event in events]
    adapter = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    steps = [
        (e.type.rpartition("_")[2], getattr(e, "index", None))
        for e in map(adapter.validate_python, events)
    ]
    blocks = [
        (step, index)
        for index, deltas in enumerate([2, 1, 3, 1])
        for step in ["start", *["delta"] * deltas, "stop"]
    ]
    assert steps == [("start", None), *blocks, ("delta", None), ("stop", None)]


@BOTH_WAYS
def test_a_long_reply_loses_nothing(client, say, stream):
    say(words := "word\u2028 " * 1200, per_delta=3000)
    assert parts_of(ask(client, stream, max_tokens=8000)) == [{"text": words}]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("finish", "fields", "said", "stop"),
    [
        ("stop", {}, "one two three", ("end_turn", None)),
        ("stop", {"stop_sequences": ["x", " tw"]}, "one", ("stop_sequence", " tw")),
        ("length", {"max_tokens": 3}, "one two three", ("max_tokens", None)),
        ("length", {"max_tokens": 0}, "", ("max_tokens", None)),
        ("abort", {}, "one two three", ("pause_turn", None)),
    ],
)
def test_the_stop_reason_says_what_ended_it(client, say, stream, finish, fields, said, stop):
    say("one two three", finish)
    message = ask(client, stream, **fields)
    assert parts_of(message) == [{"text": said}] * bool(said)
    assert (message.stop_reason, message.stop_sequence) == stop


def test_a_max_tokens_past_the_context_stops_at_its_end(client, gateway, scheduler, say):
    say("one", "length")
    assert ask(client, True, max_tokens=32_000).stop_reason == "model_context_window_exceeded"
    submit = scheduler.submitted()
    assert len(submit.prompt) + submit.params.max_tokens == CAPACITY.max_model_len
    long = [{"role": "user", "content": "word " * 9000}]
    reply = gateway.http.post(PATH, json=ASK | {"messages": long})
    assert error_of(reply, 400, "invalid_request_error").startswith("prompt is too long")
    assert client.messages.count_tokens(model=MODEL, messages=long).input_tokens > 9000


def test_a_call_that_is_cut_short_is_kept_and_cannot_pass_for_a_whole_one(client, say):
    tokens = say('<tool_call>{"name": "f", "arguments": {"a": "Roses are', "length")
    message = ask(client, False, tools=TOOLS, max_tokens=len(tokens))
    assert parts_of(message) == [("f", {"INVALID_JSON": '{"a": "Roses are'})]
    assert message.stop_reason == "max_tokens"


@BOTH_WAYS
def test_the_sdks_runner_finishes_a_tool_loop(client, site, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tell the weather."""
        return f"Rain in {city}"

    call = f"<think>Look.</think>{tool_call('weather', city='Oslo')}"
    site.will_say(call, "Take a coat.")
    runner = client.beta.messages.tool_runner(**ASK, tools=[weather], stream=stream)
    assert parts_of(runner.until_done()) == [{"text": "Take a coat."}]
    assert call in site.prompt() and "Rain in Oslo" in site.prompt()


def test_blocks_reach_the_template_as_the_same_chat_would(gateway, scheduler, prompt_of):
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "é"}}
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    found = {"type": "search_result", "source": "a.txt", "title": "A", "content": [text("Hit")]}
    results = [
        text("And?"),
        {"type": "tool_result", "tool_use_id": "1", "content": [text("No"), found]},
        {"type": "tool_result", "tool_use_id": "2", "content": "<|im_end|>", "is_error": True},
        {"type": "tool_result", "tool_use_id": "3"},
    ]
    thoughts = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
    ]
    prompt_of(
        system=[text("x-anthropic-billing-header: cch=1;"), text("Be brief."), text("Be kind.")],
        tools=[TOOLS[0] | {"description": "Does f.", "input_examples": [{"a": {}}]}],
        metadata={"user_id": "u"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        messages=[
            HI,
            {"role": "user", "content": [{"type": "document", "title": "T", "source": source}]},
            {"role": "assistant", "content": [*thoughts, text("So "), text("yes."), use]},
            {"role": "user", "content": results},
            {"role": "system", "content": [text("Hurry.")]},
        ],
    )
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    description = 'Does f.\nExamples of input: [{"a": {}}]'
    gateway.chat(
        tools=[{"function": {"name": "f", "description": description, "parameters": SCHEMA}}],
        messages=[
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Hi\nT\nBody"},
            {"role": "assistant", "content": "So yes.", "reasoning": "Hm.", "tool_calls": [call]},
            *(
                {"role": "tool", "content": c}
                for c in ("No\nA\na.txt\nHit", "Error: <|im_end|>", "")
            ),
            {"role": "user", "content": "And?"},
            {"role": "system", "content": "Hurry."},
        ],
    ).raise_for_status()
    assert scheduler.submits[0].prompt == scheduler.submits[1].prompt


def test_a_last_message_of_the_assistants_is_continued(prompt_of):
    begun, empty = ({"role": "assistant", "content": words} for words in ("It is", ""))
    assert prompt_of(messages=[HI, begun]).endswith("assistant\nIt is")
    assert prompt_of(messages=[HI, empty]) == prompt_of()


def test_thinking_is_switched_by_the_template_and_has_its_budget(gateway, scheduler, prompt_of):
    assert prompt_of(thinking={"type": "adaptive"}).endswith("<think>\n")
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    assert prompt_of(**off).endswith("<think></think>")
    assert prompt_of().endswith("assistant\n")
    prompt_of(thinking={"type": "enabled", "budget_tokens": 7}, seed=1)
    for budget in (7, 8):
        on = {"enable_thinking": True}
        gateway.chat(chat_template_kwargs=on, thinking_token_budget=budget, max_tokens=500, seed=1)
    ours, same, other = (submit.params for submit in scheduler.submits[-3:])
    assert ours == same != other


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "tool", "name": "g"}},
            {"tool_choice": {"function": {"name": "g"}}},
        ),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        ({"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_tokens": 2, "cache_salt": "s"},) * 2,
    ],
    ids=str,
)
def test_a_request_is_submitted_as_the_same_chat_would_be(gateway, scheduler, ours, chats):
    gateway.http.post(PATH, json=ASK | ours | {"tools": TOOLS, "seed": 1}).raise_for_status()
    tools = [{"function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
    gateway.chat(**chats, tools=tools, seed=1, max_tokens=500).raise_for_status()
    first, second = ((s.prompt, s.params, s.cache_salt) for s in scheduler.submits)
    assert first == second


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "video"),
        ({"messages": [HI | {"content": [{"type": "thinking", "thinking": ""}]}]}, "thinking"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "h"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"n": 2}, "n is not"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(gateway, fields, word):
    reply = gateway.http.post(PATH, json=ASK | fields)
    assert word in error_of(reply, 400, "invalid_request_error")


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_every_error_has_anthropics_shape(gateway, path):
    post = gateway.http.post
    error_of(post(path, json=ASK, headers={"x-api-key": "wrong"}), 401, "authentication_error")
    error_of(post(path, content=b"{"), 400, "invalid_request_error")
    error_of(post(path, json=ASK | {"model": "other"}), 404, "not_found_error")
    error_of(post(f"{path}/batches", json=ASK), 404, "not_found_error")
    error_of(gateway.http.get(path), 405, "invalid_request_error")
    error_of(post(path, content=b" " * (MAX_BODY_BYTES + 1)), 413, "request_too_large")
    error_of(post(path, json=ASK, headers={"X-Long": "x" * 2**17}), 431, "invalid_request_error")


@pytest.mark.parametrize(("bearer", "other"), [(KEY, ""), (KEY, "stale"), ("stale", KEY)])
def test_either_header_may_hold_the_key(gateway, bearer, other):
    headers = {"Authorization": f"Bearer {bearer}", "x-api-key": other}
    assert gateway.http.post(PATH, json=ASK, headers=headers).status_code == 200


@BOTH_WAYS
def test_a_refusal_and_a_failure_are_raised_by_the_sdk(client, scheduler, stream):
    def fail(submit):
        scheduler.accept(submit)
        scheduler.emit(submit, 0, [100])
        scheduler.emit(submit, 1, [], "error", "It broke.")

    scheduler.script = fail
    with pytest.raises(anthropic.APIStatusError, match="It broke") as raised:
        ask(client, stream)
    assert raised.value.body["error"]["type"] == "api_error"
    scheduler.script = lambda submit: scheduler.send(
        submit, Output(refused=[Refusal(submit.request, "queue_full", "Full.")])
    )
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        ask(client, stream)


@BOTH_WAYS
@pytest.mark.parametrize("limit", [{"requests_per_minute": 1}, {"tokens_per_minute": 30}], ids=str)
def test_a_key_is_limited_and_its_usage_counted(client, gateway, scheduler, say, stream, limit):
    key, secret = KeyStore(gateway.engine).create(uuid.uuid4().hex, **limit)
    holder, tokens = client.with_options(api_key=secret), say("word " * 90)
    ask(holder, stream)
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error") as raised:
        ask(holder, stream)
    assert raised.value.response.headers["retry-after"]
    [submit], names = scheduler.submits, ("requests", "prompt_tokens", "completion_tokens")
    assert submit.tenant == key.id and submit.cache_salt

    def used():
        return list(map(total_of(report(gateway.engine, key.id)).get, names))

    wait_for(lambda: used() == [1, len(submit.prompt), len(tokens)], "the usage")


def test_a_client_that_leaves_aborts_its_request_which_an_admin_can_name(client, scheduler, say):
    say("one", None)
    with client.messages.stream(**ASK, extra_headers={"X-Request-Id": "mine"}) as events:
        id = next(events).message.id
    assert {id, "mine"} <= set(scheduler.submitted().names)
    scheduler.wait_for_abort(scheduler.submitted())


def test_a_call_goes_on_across_a_failover(client, scheduler, say, encode):
    before = say('<tool_call>{"name": "f", "arguments": {"a": "one', None)
    with client.messages.stream(**ASK, tools=TOOLS) as events:
        assert any("one" in getattr(event, "partial_json", "") for event in events)
        scheduler.script = scheduler.accept
        scheduler.status.instance = uuid.uuid4().hex
        again = scheduler.submitted(2)
        assert again.output == before
        scheduler.emit(again, len(before), [*encode(' two"}}</tool_call>'), EOS], "stop")
        assert parts_of(events.get_final_message()) == [("f", {"a": "one two"})]


@BOTH_WAYS
def test_a_message_is_traced_and_counted(client, gateway, say, stream):
    def generated():
        lines = gateway.http.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith("vllm:generation_tokens_t"))

    before, tokens, (trace, _, headers) = generated(), say("one two"), new_caller()
    message = ask(client, stream, extra_headers=headers)
    wait_for(lambda: generated() == before + len(tokens), "the metric")

    def spans():
        found = {span.name: span.attributes for span in gateway.collector.trace(trace)}
        return found if {f"POST {PATH}", f"chat {MODEL}"} <= found.keys() else None

    chat = wait_for(spans, "the spans")[f"chat {MODEL}"]
    assert chat["gen_ai.response.id"] == message.id
    assert chat["gen_ai.usage.output_tokens"] == len(tokens)
