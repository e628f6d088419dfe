"""The queue of new grammars: its turns, its bound, and checks whose callers leave."""

import asyncio
import contextlib
import socket

import msgspec
import psutil
import pytest

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.options import StructuredOutputs
from sluice.services.gateway.text.grammar import checker_pool
from sluice.services.gateway.text.grammar.builder import ReplyStructure
from tests.services.gateway.stand_in import Scheduler, running_gateway
from tests.services.worker.byte_tokenizer import write_byte_tokenizer
from tests.support import running_redis, wait_for

KEY, OTHER_KEY = "key-of-the-first", "key-of-the-second"


@pytest.fixture(scope="module")
def keyed(smollm2_folder):
    with (
        running_redis() as url,
        Scheduler(url),
        running_gateway(smollm2_folder, url, api_key=KEY, admin_key=OTHER_KEY) as gateway,
    ):
        gateway.wait_until("/ready", 200)
        yield gateway


def complete(gateway, key, regex):
    body, headers = {"prompt": [5], "guided_regex": regex}, {"Authorization": f"Bearer {key}"}
    return gateway.http.post("/v1/completions", json=body, headers=headers).status_code


def begin(gateway, regex):
    """A socket on which the first key has asked for a completion."""
    body = msgspec.json.encode({"prompt": [5], "guided_regex": regex})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    client = socket.create_connection(("127.0.0.1", gateway.port), 30)
    client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return client


def test_a_keys_slow_grammars_hold_up_no_other_key_and_go_when_their_callers_do(keyed):
    """A stopped checker stands for a slow grammar."""
    children, stopped = psutil.Process(keyed.process.pid).children, []
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(begin(keyed, f"slow{n}")) for n in range(8)]

        def stop_two():
            for checker in children():
                if checker not in stopped and "grammar.check" in " ".join(checker.cmdline()):
                    checker.suspend()
                    stopped.append(checker)
                    stack.callback(lambda own=checker: own.is_running() and own.kill())
            return len(stopped) >= 2

        wait_for(stop_two, "two checkers")
        assert complete(keyed, OTHER_KEY, "small") == 200
        for client in clients:
            client.close()
        wait_for(lambda: not any(c.is_running() for c in stopped), "the checks to be dropped")
        assert complete(keyed, KEY, "small too") == 200


def test_the_queue_is_bounded_for_each_key(tmp_path, monkeypatch):
    monkeypatch.setattr(checker_pool, "MAX_QUEUED_BYTES_A_KEY", 3 * 2**13)
    checkers = checker_pool.CheckerPool(tmp_path, write_byte_tokenizer(tmp_path), 300)
    line = msgspec.json.encode(ReplyStructure(StructuredOutputs(regex="a")))

    async def outcomes(tenants):
        checks = (checkers.check(line, tenant) for tenant in tenants)
        done = await asyncio.gather(*checks, return_exceptions=True)
        return [one.status if isinstance(one, ApiError) else one.problem for one in done]

    try:
        assert asyncio.run(outcomes("aaaab")) == ["", "", "", 429, ""]
        assert asyncio.run(outcomes("aaa")) == [""] * 3
    finally:
        for process in checkers._idle:
            process.communicate()
