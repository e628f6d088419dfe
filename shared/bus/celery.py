"""The Celery application that carries a replica's transfers, on the mesh's own Redis."""

import os

from celery import Celery

from sluice.shared.bus import redis_keys

TRANSFER_TASK = "sluice.transfer"


def celery_app(redis_url: str, replica: str) -> Celery:
    # Variables meant for another program's Celery would override ours, the broker included.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("sluice", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url="redis://",
        broker_transport="sluice.shared.bus.celery_transport:BrokerTransport",
        task_default_queue=redis_keys.transfer_queue(replica),
        task_serializer="json",
        accept_content=["json"],
        # Tickets make up for a lost task and void a repeated one, so Celery need do neither.
        task_ignore_result=True,
        task_publish_retry=False,
        broker_transport_options={"redis_url": redis_url, "ack_emulation": False, "max_retries": 0},
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        worker_consumer="sluice.shared.bus.celery_consumer:Consumer",
        # With a limit, tasks would wait for acknowledgements that the threads pool sends late.
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app
