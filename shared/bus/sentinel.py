"""Finds a Redis primary through its Sentinels, and moves a process's connections when it changes.

After a failover the old primary may be silent, or may take writes for some seconds more. So a
thread keeps asking, and cuts every connection to it. To their users that is a Redis outage.
"""

import functools
import re
import threading
import time
import weakref
from typing import Any, Protocol
from urllib.parse import unquote

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

SCHEMES = ("redis+sentinel://", "rediss+sentinel://")
URL = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?P<login>[^/]*@)?(?P<hosts>[^/?]+)"
    r"/(?P<name>[^/?]+)(?P<rest>(/\d*)?(\?.*)?)"
)
FORM = "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME"
DEFAULT_PORT = 26379
ASK_TIMEOUT = 1
WATCH_INTERVAL = 0.25


class PrimaryConnection(Protocol):
    """A connection to the primary."""

    host: str
    port: int

    def cut(self) -> None:
        """Break the connection from another thread, so that a blocked read fails."""


class Primary:
    """The address of a named primary, and the connections that were made to it."""

    def __init__(self, name: str, sentinels: list[dict[str, Any]]) -> None:
        self.address: tuple[str, int] | None = None
        self._name = name
        self._sentinels = [redis.ConnectionPool(**options) for options in sentinels]
        self._connections: weakref.WeakSet[PrimaryConnection] = weakref.WeakSet()
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="sentinel", daemon=True).start()

    def follow(self, connection: PrimaryConnection) -> None:
        """Point a connection at the primary: the last known one, while no Sentinel answers."""
        problems = self.refresh()
        if self.address is None:
            raise redis.ConnectionError(f"No Sentinel names {self._name}. {' '.join(problems)}")
        with self._lock:
            connection.host, connection.port = self.address
            self._connections.add(connection)

    def refresh(self) -> list[str]:
        """Ask for the address, and cut the connections to any other. Return what went wrong."""
        problems = []
        for pool in list(self._sentinels):
            where = "{host}:{port}".format_map(pool.connection_kwargs)
            try:
                sentinel: Any = redis.Redis(connection_pool=pool)
                found = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
            except redis.AuthenticationError:
                problems.append(f"{where} wants the right `?sentinel_password=` in the URL.")
            except redis.RedisError as error:
                problems.append(f"{where}: {error}")
            else:
                if found:
                    self._move(pool, (found[0].decode(), int(found[1])))
                    return []
                problems.append(f"{where} watches no primary of that name.")
        return problems

    def _move(self, source: redis.ConnectionPool, address: tuple[str, int]) -> None:
        with self._lock:
            self.address = address
            self._sentinels = sorted(self._sentinels, key=lambda pool: pool is not source)
            for connection in self._connections:
                if (connection.host, connection.port) != address:
                    connection.cut()

    def _watch(self) -> None:
        while True:
            time.sleep(WATCH_INTERVAL)
            if self._connections:
                self.refresh()


@functools.cache  # a process has one Primary for a URL, so all its connections move together
def parse_sentinel_url(url: str) -> dict[str, Any]:
    """Read a Sentinel URL as redis-py reads a plain one, with a `primary` in place of the host."""
    if not (parts := URL.fullmatch(url)):
        raise ValueError(f"a Sentinel URL looks like {FORM}")
    scheme, login = parts["scheme"], parts["login"] or ""
    options: dict[str, Any] = dict(parse_url(f"{scheme}://{login}primary{parts['rest']}"))
    common = {name: value for name, value in options.items() if name.startswith("ssl_")}
    common |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    common |= {"socket_timeout": ASK_TIMEOUT, "socket_connect_timeout": ASK_TIMEOUT}
    common |= {"retry": Retry(NoBackoff(), 0), "port": DEFAULT_PORT, "protocol": 2}
    hosts = parts["hosts"].split(",")
    sentinels = [common | dict(parse_url(f"{scheme}://{host}")) for host in hosts]
    if not all("host" in sentinel for sentinel in sentinels):
        raise ValueError(f"a Sentinel URL looks like {FORM}")
    return options | {"primary": Primary(unquote(parts["name"]), sentinels)}
