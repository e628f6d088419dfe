"""Kombu's Redis transport, on our own connections and with every key under `sluice:`."""

from typing import Any

from kombu.transport import redis as kombu_redis

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import check_writable, pool_options


class BrokerChannel(kombu_redis.Channel):
    """A kombu channel to the Redis that the transport option `redis_url` names."""

    do_restore = False  # tickets make up for a lost task, which kombu might dump to a file
    keyprefix_queue = redis_keys.CELERY + "binding:%s"
    keyprefix_binding_permanent = redis_keys.CELERY + "permanent:%s"
    keyprefix_binding_deadlines = redis_keys.CELERY + "deadlines"

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        try:
            check_writable(self.client)  # or the consumer would start and fail over and over
        except Exception:
            self.close()
            raise

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        options = {"db": 0} | pool_options(self.connection.client.transport_options["redis_url"])
        # Kombu subclasses this, so that its event loop hears of a connection's end.
        self.connection_class = options["connection_class"]
        return options | {"connection_class": super()._connparams(asynchronous)["connection_class"]}


class BrokerTransport(kombu_redis.Transport):
    """The transport that makes those channels."""

    Channel = BrokerChannel
