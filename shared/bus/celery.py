"""The Celery application that carries a replica's transfers, on the mesh's own Redis."""

import os
import ssl
from urllib.parse import quote

from celery import Celery
from redis.connection import parse_url

from sluice.shared.bus import redis_keys
from sluice.shared.bus.connection import SOCKET_TIMEOUT

TRANSFER_TASK = "sluice.transfer"


def celery_app(redis_url: str, replica: str) -> Celery:
    # Variables meant for another program's Celery would override ours, the broker included.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("sluice", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url=broker_url(redis_url),
        task_default_queue=redis_keys.transfer_queue(replica),
        task_serializer="json",
        accept_content=["json"],
        # Tickets make up for a lost task and void a repeated one, so Celery need do neither.
        task_ignore_result=True,
        task_publish_retry=False,
        broker_transport_options={
            "ack_emulation": False,
            "max_retries": 0,
            "socket_timeout": SOCKET_TIMEOUT,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        worker_consumer="sluice.shared.bus.celery_consumer:Consumer",
        # With a limit, tasks would wait for acknowledgements that the threads pool sends late.
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    if redis_url.startswith("rediss:"):  # Celery's default is to check no certificate
        options = {k: v for k, v in parse_url(redis_url).items() if k.startswith("ssl_")}
        app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | options
    return app


def broker_url(redis_url: str) -> str:
    """redis-py's URL as Celery spells it."""
    parts: dict = dict(parse_url(redis_url))
    user, password = (quote(parts.get(name, ""), safe="") for name in ("username", "password"))
    login, database = f"{user}:{password}@" if password else "", parts.get("db", 0)
    if "path" in parts:
        return f"redis+socket://{login}{quote(parts['path'])}?virtual_host={database}"
    host = parts.get("host", "localhost")
    host = f"[{host}]" if ":" in host else host
    return f"{redis_url.partition(':')[0]}://{login}{host}:{parts.get('port', 6379)}/{database}"
