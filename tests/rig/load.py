"""Clients that stream seeded requests without a pause, while a test disturbs the server."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import wait_for

# Together they are more than the rig's device pool, so blocks keep moving between the tiers.
PROMPTS = [[100 + 7 * number + token % 5 for token in range(150)] for number in range(10)]
OUTPUT_TOKENS = 48
STREAMS = 4


class Load:
    """Sends the PROMPTS over and over, to `clients` in turn, as a load balancer would."""

    def __init__(self, *clients, **fields):
        self.clients, self.outputs = list(clients), []
        self._fields = fields
        self._numbers = itertools.count()
        self._turn, self._stopped = threading.Lock(), threading.Event()

    @contextlib.contextmanager
    def running(self):
        """Any request that fails, fails the block."""
        with ThreadPoolExecutor(STREAMS) as threads:
            self._streams = [threads.submit(self._stream) for _ in range(STREAMS)]
            try:
                yield self
            finally:
                self._stopped.set()
        for stream in self._streams:
            stream.result()

    def wait_for_round(self):
        """Wait until as many more requests have ended as there are prompts."""
        goal = len(self.outputs) + len(PROMPTS)

        def is_over():
            return len(self.outputs) >= goal or any(s.done() and s.result() for s in self._streams)

        wait_for(is_over, "a round of requests", 120)

    def take_out(self, client):
        """Send it no new request. Those that it has accepted go on."""
        with self._turn:
            self.clients.remove(client)

    def _stream(self):
        while not self._stopped.is_set():
            with self._turn:
                number = next(self._numbers)
                client, prompt = (all[number % len(all)] for all in (self.clients, PROMPTS))
                output = client.start(prompt, OUTPUT_TOKENS, seed=prompt[0], **self._fields)
            self.outputs.append(output.result())
