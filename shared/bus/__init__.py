"""Redis as the services' bus: connections, keys, mailboxes, heartbeats, the gate and Celery."""
