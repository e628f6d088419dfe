"""Every Redis key. Redis carries messages, never KV bytes, and holds nothing that must last."""

HEARTBEAT_INTERVAL = 0.25
HEARTBEAT_TTL = 5  # seconds of silence after which a scheduler or a worker counts as dead
INBOX_TTL = 60  # a list that nobody has written to for this long is dropped: its reader is gone

REPLICAS = "sluice:replicas"  # a set of replica ids; those with a status are alive


def replica_status(replica: str) -> str:
    """A ReplicaStatus, rewritten by the scheduler at each heartbeat."""
    return f"sluice:replica:{replica}:status"


def worker_heartbeat(replica: str) -> str:
    """The worker process's random id, from the moment that it can take plans."""
    return f"sluice:replica:{replica}:worker"


def scheduler_inbox(replica: str) -> str:
    """A list of ToScheduler messages: the replica's request stream, and its worker's results."""
    return f"sluice:replica:{replica}:requests"


def worker_inbox(replica: str) -> str:
    """A list of ToWorker messages."""
    return f"sluice:replica:{replica}:plans"


def gateway_inbox(gateway: str) -> str:
    """A list of Output messages."""
    return f"sluice:gateway:{gateway}:outputs"
