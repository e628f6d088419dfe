"""Checking a request's Host and Origin headers, so that a web page cannot call a keyless server.

A page can make a browser call this machine, which its Origin shows. It can also point a name of its
own at this machine and so read the replies, which its Host shows.
"""

import contextlib
import fnmatch
import functools
import ipaddress
import socket
from urllib.parse import urlsplit

import psutil

from sluice.shared.settings import Settings, split_list

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class AllowedHosts:
    """The names by which a caller with no key may reach this server."""

    def __init__(self, settings: Settings) -> None:
        self._listed = [entry.lower() for entry in split_list(settings.allowed_hosts)]
        self._patterns = [_name_in(entry) for entry in self._listed]
        self._names = {"localhost", "127.0.0.1", "::1", settings.host.lower()} - {""}

    def is_foreign_origin(self, origin: str | None, host: str) -> bool:
        """Tell whether an Origin is neither the Host nor listed (a proxy may replace the Host)."""
        if origin is None:
            return False
        scheme, _, site = origin.lower().partition("://")
        return scheme not in ("http", "https") or site not in (host.lower(), *self._listed)

    def is_listed(self, host: str) -> bool:
        """Tell, with no look-up, whether a Host is a usual name of loopback or an allowed one."""
        name = _name_in(host)
        return name in self._names or any(fnmatch.fnmatchcase(name, p) for p in self._patterns)

    def allows(self, host: str) -> bool:
        """Tell whether a Host is listed or is this machine's. It may wait for a name server."""
        if self.is_listed(host):
            return True
        if address := parse_address(name := _name_in(host)):
            cards = psutil.net_if_addrs().values()
            own = {parse_address(entry.address) for card in cards for entry in card}
            return address.is_loopback or address.is_unspecified or address in own
        return name in _own_names()


def parse_address(text: str) -> Address | None:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(text.partition("%")[0])
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_loopback(text: str) -> bool:
    return bool((address := parse_address(text)) and address.is_loopback)


def _name_in(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


@functools.cache
def _own_names() -> set[str]:
    return {socket.gethostname().lower(), socket.getfqdn().lower()}
