"""The roster of the services that run with no supervisor, from which gateways learn of their ends.

Such a service keeps its line in a Redis hash fresh, and holds a presence channel. It signs off
before an end that it sees coming. One that goes without that has died.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from hashlib import sha256

import msgspec
import redis
from msgspec import Struct

from sluice.shared.bus import redis_keys
from sluice.shared.bus.presence import Presence
from sluice.shared.errors import SluiceError
from sluice.shared.process import Process

BEAT_SECONDS = 1
KEPT_SECONDS = 3600  # for which an end waits in Redis for a gateway to read it
MAX_PROBLEM_LENGTH = 2000


class Member(Struct):
    """One process's line in the roster. Gateways of other versions read it too."""

    service: str
    replica: str | None
    host: str
    pid: int
    started_at: float
    seen_at: float = 0.0
    presence: str = ""


@contextlib.contextmanager
def on_roster(client: redis.Redis, service: str, replica: str | None) -> Iterator[None]:
    """Keep this process on the roster, and sign off when the block ends."""
    member = Member(service, replica, socket.gethostname(), os.getpid(), time.time())
    presence, id = Presence(client), _own_id()

    def beat() -> None:
        with contextlib.suppress(redis.RedisError):
            presence.keep()
            member.seen_at, member.presence = time.time(), presence.channel
            client.hset(redis_keys.ROSTER, id, msgspec.json.encode(member).decode())

    def keep_beating() -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            beat()

    def terminate(*_: object) -> None:
        sign_off(client)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate)  # until the service sets its own, if it drains
    beat()
    threading.Thread(target=keep_beating, name="roster", daemon=True).start()
    problem = ""
    try:
        yield
    except Exception as error:  # any message but our own may quote a request
        ours = isinstance(error, SluiceError)
        problem = str(error) if ours else f"It raised {type(error).__name__}; its log has more."
        raise
    finally:
        sign_off(client, problem)


def sign_off(client: redis.Redis, problem: str = "") -> None:
    """Say that this process is about to end, and why, if that is for a fault."""
    with contextlib.suppress(redis.RedisError):
        words = problem[:MAX_PROBLEM_LENGTH].encode(errors="replace")
        client.set(redis_keys.last_words(_own_id()), words, KEPT_SECONDS)


def _own_id() -> str:
    return sha256(msgspec.json.encode(Process.current())).hexdigest()[:32]
