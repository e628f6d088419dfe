"""Every Redis key. Redis carries messages, never KV bytes, and holds nothing that must last."""

HEARTBEAT_INTERVAL = 0.25
HEARTBEAT_TTL = 5  # seconds of silence after which requests leave a scheduler or a worker
STALL_SECONDS = 30  # for which a silent process is taken for stalled, where nothing else tells
GATEWAY_STALL_SECONDS = 18  # for which a silent gateway keeps its requests, and its outputs pile up
INBOX_TTL = 60  # a list that nobody has written to for this long is dropped: its reader is gone

REPLICAS = "sluice:replicas"  # a set of replica ids; those with a status are alive
ROSTER = "sluice:roster"  # a hash with a Member for each service that has no supervisor
INBOXES = "sluice:lists"  # the lists of messages, scored by when they are dropped; 0 if just used
GATEWAYS = "sluice:gateways"  # their ids, scored by when their heartbeats lapse

CONTROL = "sluice:control"  # the Control that SQL holds, as the gateways mirror it
GATE = "sluice:gate"  # a hash with `open` and `epoch`; missing means shut
CONTROL_DATABASE = "sluice:control:database"  # whose state is mirrored, while its gateways live
CONTROL_KEYS = [CONTROL, GATE, CONTROL_DATABASE]
LEASES = "sluice:gate:leases"  # the tickets of running transfers, scored by when their leases end

TALLY = "sluice:tally"  # a hash of the counters that the gateways share
WRITE_CHECK = "sluice:writable"  # written only to see that Redis takes writes
CELERY = "sluice:celery:"  # the start of the keys that Celery keeps for itself


def presence(process: str) -> str:
    """A channel; see presence.py."""
    return f"sluice:present:{process}"


def replica_status(replica: str) -> str:
    """A ReplicaStatus, rewritten by the scheduler at each heartbeat."""
    return f"sluice:replica:{replica}:status"


def worker_heartbeat(replica: str) -> str:
    """A WorkerBeat."""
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


def gateway_aborts(gateway: str) -> str:
    """A list of the AbortNamed that admins gave to other gateways."""
    return f"sluice:gateway:{gateway}:aborts"


def gateway_heartbeat(gateway: str) -> str:
    """Present while the gateway lives, and so can finish the operation that it owns."""
    return f"sluice:gateway:{gateway}:alive"


def record_inbox(reader: str) -> str:
    """A list of the searches of the record that a gateway is asked, or of one's answers."""
    return f"sluice:record:{reader}"


def last_words(process: str) -> str:
    """Set by a process as it ends: to the fault, or to "" if there was none."""
    return f"sluice:roster:{process}:words"


def rate_limits(key: str) -> str:
    """A hash with the times at which an API key's two buckets are full again."""
    return f"sluice:key:{key}:rates"


def unwritten_usage(database: str) -> str:
    """A hash of the usage totals that a database may not have yet."""
    return f"sluice:usage:{database}"


def abort_counts(call: str) -> str:
    """A list, to which each scheduler or gateway adds how many requests an AbortNamed ended."""
    return f"sluice:abort:{call}"


def push_calls(worker: str) -> str:
    """A list of the PushCalls for one worker process."""
    return f"sluice:push:calls:{worker}"


def push_reports(call: str) -> str:
    """A list, to which a PushReport is added for each rank that a PushCall reached."""
    return f"sluice:push:reports:{call}"


def push_note(name: str) -> str:
    """What one call of a weight push leaves for the next, which another gateway may take."""
    return f"sluice:push:note:{name}"


def transfer_status(replica: str) -> str:
    """A TransferStatus, rewritten by the transfer service with its leases."""
    return f"sluice:replica:{replica}:transfer"


def transfer_inbox(replica: str) -> str:
    """A list of Nudge messages."""
    return f"sluice:replica:{replica}:transfer:nudges"


def transfer_queue(replica: str) -> str:
    """Celery's list of the replica's tasks."""
    return f"sluice:replica:{replica}:transfer:tasks"


def tickets(replica: str) -> str:
    """A hash from each live ticket to the Process that runs it, or to "" until one does."""
    return f"sluice:replica:{replica}:tickets"


def tickets_in_doubt(replica: str) -> str:
    """Set when the scheduler has lost Redis, until the transfer service writes its tickets anew."""
    return f"sluice:replica:{replica}:tickets:doubt"
