"""What a cloud would run for us: a replicated Redis behind Sentinel, and PgBouncer."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import free_port, need_program, wait_for

LIMITS = "~sluice:* &sluice:* +@all -@dangerous"  # as docs/deploy.md has them


class RedisServer:
    """A Redis on a free port of loopback. Its default user, `admin`, is the test's own."""

    def __init__(self, stack, *lines, program="redis-server", flags=()):
        self.port = free_port()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lines = [f"port {self.port}", "bind 127.0.0.1", "requirepass root", 'save ""', *lines]
        (folder / "redis.conf").write_text("\n".join(lines))
        command = [need_program(program), folder / "redis.conf", *flags]
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        stack.enter_context(process)
        stack.callback(process.kill)
        self.process = psutil.Process(process.pid)
        self.url = f"redis://:root@127.0.0.1:{self.port}"
        self.admin = stack.enter_context(
            redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))
        )
        wait_for(self._answers, "Redis to listen")

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.admin.ping()

    @contextlib.contextmanager
    def configured(self, name, value):
        (old,) = self.admin.config_get(name).values()
        self.admin.config_set(name, value)
        try:
            yield
        finally:
            self.admin.config_set(name, old)

    def full(self):
        return self.configured("maxmemory", 1)

    @contextlib.contextmanager
    def read_only(self):
        """Make it the replica of a port on which nothing listens."""
        self.admin.replicaof("127.0.0.1", free_port())
        try:
            yield
        finally:
            self.admin.replicaof("NO", "ONE")


class ReplicatedRedis:
    """A primary, its replica and a Sentinel. `url` is for a user who has only the `limits`."""

    def __init__(self, stack, limits=LIMITS):
        self._stack = stack
        self._lines = [f"user sluice on >p@ss {limits}", "masterauth root"]
        self._lines += ["repl-diskless-sync-delay 0"]
        self.primary = RedisServer(stack, *self._lines)
        self.replica = RedisServer(stack, *self._lines, f"replicaof 127.0.0.1 {self.primary.port}")
        self._wait_until_replicated()
        watch = [f"sentinel monitor mesh 127.0.0.1 {self.primary.port} 1"]
        watch += ["sentinel auth-pass mesh root", "sentinel down-after-milliseconds mesh 600000"]
        self.sentinel = RedisServer(stack, *watch, flags=["--sentinel"])
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}"  # the first is down
        self.url = f"redis+sentinel://sluice:p%40ss@{hosts}/mesh/1?sentinel_password=root"

    def _wait_until_replicated(self):
        def is_up():
            return self.replica.admin.info("replication")["master_link_status"] == "up"

        wait_for(is_up, "the replica")

    def stop_replicating(self):
        """Let the replica fall behind: a failover then loses all that is written from now on."""
        self.primary.admin.set("mark", mark := uuid.uuid4().bytes)
        wait_for(lambda: self.replica.admin.get("mark") == mark, "the replica to catch up")
        self.replica.admin.config_set("masterauth", "wrong")
        self.primary.admin.client_kill_filter(_type="slave")

    def fail_over(self):
        """Have Sentinel promote the replica. For some seconds, the old primary takes writes too."""

        def has_begun():
            with contextlib.suppress(redis.ResponseError):  # until it has heard from the replica
                return self.sentinel.admin.execute_command("SENTINEL", "FAILOVER", "mesh")

        def is_promoted():
            ask = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", "mesh"
            return int(self.sentinel.admin.execute_command(*ask)[1]) == self.replica.port

        wait_for(has_begun, "a failover")
        wait_for(is_promoted, "the promotion")
        self.primary, self.replica = self.replica, self.primary


@contextlib.contextmanager
def running_pgbouncer(postgres_url):
    """Yield a database's URL through PgBouncer, which lends two connections by the transaction."""
    parts, port = urlsplit(postgres_url), free_port()
    program = shutil.which("pgbouncer", path="/usr/sbin") or need_program("pgbouncer")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text('"sluice" "secret"\n')
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host={parse_qs(parts.query)['host'][0]}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {folder}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        command = [program, "-q", f"{folder}/pgbouncer.ini"]
        command += [] if os.geteuid() else ["-u", "nobody"]  # it refuses to run as root
        with subprocess.Popen(command) as server:
            try:
                listens = psutil.Process(server.pid).net_connections
                wait_for(lambda: any(c.status == "LISTEN" for c in listens()), "PgBouncer")
                yield f"postgresql://sluice:secret@127.0.0.1:{port}{parts.path}"
            finally:
                server.kill()
