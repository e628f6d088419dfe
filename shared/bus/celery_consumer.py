"""Celery's consumer, back as soon as Redis is."""

from typing import Any

import celery.worker.consumer

from sluice.shared.bus.connection import RECONNECT_SECONDS


class Consumer(celery.worker.consumer.Consumer):
    """A Celery consumer that reconnects at short, even intervals."""

    def ensure_connected(self, conn: Any) -> Any:
        """Reconnect promptly. Celery's retries begin at 2 s and grow, while requests wait."""
        pause = RECONNECT_SECONDS
        conn.ensure_connection(interval_start=pause, interval_step=0, interval_max=pause)
        return super().ensure_connected(conn)
