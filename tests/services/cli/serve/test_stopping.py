"""However `sluice serve` ends, it leaves nothing behind."""

import contextlib
import os
import signal
import urllib.request

import openai
import psutil
import pytest

from tests.rig.cluster import Replicas
from tests.server import launched, serving
from tests.services.cli.support import (
    TINY_FLAGS,
    children_named,
    descendants,
    the_error,
)
from tests.support import still_running, wait_for


def open_stream(server, tokens):
    """A completion that has begun."""
    stream = server.client.completions.create(
        model=server.client.models.list().data[0].id,
        prompt="Hello",
        max_tokens=tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    next(stream)
    return stream


def shared_memory_files(processes):
    paths = {area.path for process in processes for area in process.memory_maps()}
    return [path for path in paths if path.startswith("/dev/shm/")]


def takes_requests(server):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{server.url}/ready", timeout=30):
        return True
    return False


def test_sigterm_lets_a_live_stream_finish_then_exits_with_success(tiny_model):
    with serving(tiny_model, *TINY_FLAGS, "--drain-timeout", 120) as server:
        processes, client = descendants(server), Replicas(server.url, 1)
        client.do("pause")
        with client.in_mid_stream(stream := client.start([5], 400)):
            server.process.terminate()
            wait_for(lambda: not takes_requests(server), "the drain to begin")
            assert server.process.poll() is None
        assert stream.result().usage["completion_tokens"] == 400
        assert server.process.wait(60) == 0
        assert still_running(processes) == []
        assert "Traceback" not in server.log()


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(tiny_model):
    with serving(tiny_model, *TINY_FLAGS, "--drain-timeout", 0) as server:
        stream = open_stream(server, 8000)
        server.process.terminate()
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP], ids=["ctrl-c", "hang-up"])
def test_a_terminals_signal_stops_everything_under_a_live_stream(tiny_model, stop):
    with serving(tiny_model, *TINY_FLAGS) as server:
        processes = descendants(server)
        shared = shared_memory_files(processes)
        stream = open_stream(server, 8000)
        os.killpg(server.process.pid, stop)
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.process.wait(60) == 128 + stop
        assert still_running(processes) == []
        assert not any(map(os.path.exists, shared))
        assert "Traceback" not in server.log()


def test_ctrl_c_while_the_services_load_is_quiet_and_leaves_nothing(tiny_model):
    with launched("serve", tiny_model, *TINY_FLAGS) as server:
        wait_for(lambda: children_named(server, "gateway"), "the last child to start")
        processes = descendants(server)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(60) == 130
        assert still_running(processes) == []
        assert "Traceback" not in server.log()


def test_sigkill_leaves_nothing_and_the_same_command_starts_again(tiny_model, tmp_path):
    flags = (*TINY_FLAGS, "--data-dir", tmp_path)
    with serving(tiny_model, *flags) as server:
        processes = descendants(server)
        shared = shared_memory_files(processes)
        assert children_named(server, "redis")
        server.process.kill()
        wait_for(lambda: not still_running(processes), "the children to die")
        assert not any(map(os.path.exists, shared))
    with serving(tiny_model, *flags, port=server.port) as again:
        assert list(open_stream(again, 4))[-1].usage.completion_tokens == 4


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_a_grammar_checker_that_is_busy_ends_with_the_server(tiny_model, stop):
    with serving(tiny_model, *TINY_FLAGS) as server:
        body = {"max_tokens": 2, "extra_body": {"guided_regex": "ab"}}
        server.client.completions.create(model=str(tiny_model), prompt="Hello", **body)
        (gateway,) = children_named(server, "gateway")
        (checker,) = gateway.children()
        processes = descendants(server)
        checker.suspend()  # like one deep in a compilation, it does not see its input end
        try:
            os.killpg(server.process.pid, stop)
            wait_for(lambda: not still_running(processes), "every process to end")
        finally:
            for process in still_running([checker]):
                process.kill()
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("service", "stop", "words"),
    [("worker", signal.SIGKILL, "out of memory"), ("redis", signal.SIGTERM, "Redis")],
)
def test_a_crash_loop_stops_the_rest_with_one_message(tiny_model, service, stop, words):
    def has_given_up():
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in children_named(server, service):
                child.send_signal(stop)
        return server.process.poll() is not None

    with serving(tiny_model, *TINY_FLAGS) as server:
        processes = descendants(server)
        wait_for(lambda: "Serving" in server.log(), "the announcement")
        wait_for(has_given_up, "the supervisor to give up", 120)
        message = the_error(server.process.wait(60), server.log())
        assert service in message.lower() and "crash loop" in message
        assert words in message
        assert [f"again in {delay} s" in server.log() for delay in (0.25, 1, 4)] == [True] * 3
        assert still_running(processes) == []
