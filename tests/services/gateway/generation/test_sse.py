import asyncio
import http.client
import threading

import pytest

from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import INLINE_ENTRIES, Reply, event
from sluice.services.gateway.generation.sse import EventStream, Sweeper
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import Options
from sluice.shared.protocol.messages import Delta
from tests.services.gateway.stand_in import events

LETTERS = [bytes([byte]) for byte in range(128)]
DONE = event(b"[DONE]")


class Client(Reply):
    """One stream: its events are bare text, and its socket is full while `reading` is clear."""

    def __init__(self, sweeper, log=None):
        job = Job(
            options=Options(),
            prompts=[[1]],
            prompt_field="prompt",
            stream=True,
            top_logprobs=None,
            prompt_top_logprobs=None,
        )
        super().__init__(job, None, "test")
        self.log, self.read, self.threads = [] if log is None else log, [], []
        self.reading = asyncio.Event()
        self.reading.set()
        self.output = JobOutput(job, LETTERS, hold=lambda size: None)
        self.task = asyncio.create_task(EventStream(self.output, self, self._send, sweeper).run())

    def gets(self, text, finish=None):
        choice, tokens = self.output.choices[0], list(text.encode())
        position = choice.delivered
        choice.add(Delta("", position, tokens, [0.0] * len(tokens), None, 0, finish))

    def _chunk(self, delta):
        text = "".join(delta.texts)
        if text == "unwritable":
            raise ValueError(text)
        self.log.append("made")
        self.threads.append(threading.current_thread())
        return text.encode()

    async def _send(self, message):
        if b"unsendable" in message["body"]:
            raise ValueError("unsendable")
        await self.reading.wait()
        self.log.append("sent")
        self.read.append(message["body"])


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def sleeping_clients(count, log=None):
    sweeper = Sweeper()
    clients = [Client(sweeper, log) for _ in range(count)]
    await settle()
    return clients


def test_all_events_of_a_step_are_made_before_any_is_sent_and_a_backlog_is_one_event():
    async def check():
        log = []
        clients = await sleeping_clients(3, log)
        for text in "ab":
            for client in clients:
                client.gets(text)
        await settle()
        assert log == ["made"] * 3 + ["sent"] * 3
        assert [client.read for client in clients] == [[event(b"ab")]] * 3

    asyncio.run(check())


@pytest.mark.parametrize("turns", range(4))
def test_a_full_socket_holds_only_its_own_stream_and_loses_nothing(turns):
    async def check():
        slow, fast = clients = await sleeping_clients(2)
        slow.reading.clear()
        for text in "abc":
            for client in clients:
                client.gets(text)
            for _ in range(1 + turns):
                await asyncio.sleep(0)
        assert not slow.read and fast.read == [event(b"a"), event(b"b"), event(b"c")]
        slow.reading.set()
        await settle()
        slow.gets("d", "length")
        await slow.task
        assert slow.read == [event(b"a"), event(b"bc"), event(b"d") + DONE]

    asyncio.run(check())


def test_a_socket_may_drain_before_the_task_takes_over_the_send():
    async def check():
        [client] = await sleeping_clients(1)
        client.reading.clear()
        client.gets("a")
        asyncio.get_running_loop().call_soon(client.reading.set)
        await settle()
        assert client.read == [event(b"a")]

    asyncio.run(check())


def test_tokens_that_are_due_when_the_end_comes_leave_with_it():
    async def check():
        [client] = await sleeping_clients(1)
        client.gets("a")
        client.gets("b", "length")
        await client.task
        assert client.read == [event(b"ab") + DONE]

    asyncio.run(check())


def test_a_long_event_is_made_in_a_thread():
    async def check():
        [client] = await sleeping_clients(1)
        client.gets("a" * (INLINE_ENTRIES + 1))
        await settle()
        client.gets("b", "length")
        await client.task
        assert b"".join(client.read) == event(b"a" * (INLINE_ENTRIES + 1)) + event(b"b") + DONE
        assert client.threads[0] is not threading.current_thread()

    asyncio.run(check())


@pytest.mark.parametrize("text", ["unwritable", "unsendable"])
def test_a_failure_in_a_sweep_is_raised_in_its_own_stream_alone(text):
    async def check():
        broken, sound = await sleeping_clients(2)
        broken.gets(text)
        sound.gets("a")
        with pytest.raises(ValueError, match=text):
            await broken.task
        assert sound.read == [event(b"a")] and not sound.task.done()

    asyncio.run(check())


@pytest.mark.parametrize("blocked", [False, True])
def test_a_cancelled_stream_sends_no_more(blocked):
    async def check():
        [client] = await sleeping_clients(1)
        if blocked:
            client.reading.clear()
            client.gets("a")
            await settle()
        client.task.cancel()
        await settle()
        client.reading.set()
        client.gets("b")
        await settle()
        assert client.task.cancelled() and not client.read

    asyncio.run(check())


def test_a_reader_that_lets_a_real_socket_fill_gets_every_token_in_order(gateway, scheduler):
    scheduler.script = scheduler.accept
    with gateway.send_raw(stream=True, return_token_ids=True) as client:
        stalled, tokens = scheduler.submitted(), list(range(1000, 1100))
        scheduler.will_say([100])
        for position, token in enumerate(tokens):
            scheduler.emit(stalled, position, [token], version="v" * 200_000)  # in every event
            assert gateway.complete().status_code == 200  # so the gateway has had this step
        scheduler.emit(stalled, len(tokens), [], "length")
        reply = http.client.HTTPResponse(client)
        reply.begin()
        *chunks, done = events(reply.read().decode().split("\n"))
    sent = [chunk["choices"][0]["token_ids"] for chunk in chunks]
    assert [token for some in sent for token in some] == tokens and done == "[DONE]"
    assert len(sent) < len(tokens), "the socket was never full"
