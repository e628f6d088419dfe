"""An event in a server's life, as the record lists it. Gateways and supervisors write them."""

import time
from typing import Any

from msgspec import Struct, field


class ServerEvent(Struct, kw_only=True):
    """A death, a start, a failover, an outage or an admin operation. It holds no request's text."""

    # Events with one id are one. Without an id, so are like events of several witnesses.
    id: str = ""
    at: float = field(default_factory=time.time)
    kind: str
    service: str | None = None
    replica: str | None = None
    pid: int | None = None
    message: str
    details: dict[str, Any] = {}
