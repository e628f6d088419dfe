"""The listening sockets of the gateways."""

import errno
import socket
import sys

from sluice.shared.errors import SluiceError

BACKLOG = 4096


def open_listeners(host: str, port: int, count: int) -> list[socket.socket]:
    """Take the port, and return a listening socket for each of `count` gateways."""
    try:
        # Without SO_REUSEPORT, or we would quietly join another server's sockets on this port.
        sole = _listen(host, port, reuse_port=False)
        if count == 1 or sys.platform != "linux":
            return [sole] + [sole.dup() for _ in range(count - 1)]
        # On one shared socket, whichever gateway wakes first accepts a whole burst. Given a
        # socket each, Linux deals connections out by hash.
        sole.close()
        return [_listen(host, port, reuse_port=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SluiceError(
                f"Port {port} is already in use on {host}. "
                "Stop what is using it, or choose another with --port."
            ) from error
        raise SluiceError(
            f"Cannot listen on port {port} of {host!r}. Check --host and --port. ({error})"
        ) from error


def reachable_address(listener: socket.socket) -> tuple[str, int]:
    """Where a client on this machine finds a listener, which may be bound to every address."""
    host, port = listener.getsockname()[:2]
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


def _listen(host: str, port: int, *, reuse_port: bool) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A name with both kinds of address, such as localhost, gets the one that every client tries.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.create_server(
        address,
        family=family,
        backlog=BACKLOG,
        reuse_port=reuse_port,
        dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
    )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
