"""The four services as processes of their own, so that a test can stop, hold or restart any."""

import contextlib
import json
import sys
from pathlib import Path

import msgspec
import psutil

from sluice.shared.bus import redis_keys
from sluice.shared.bus.celery import TRANSFER_TASK, celery_app
from sluice.shared.bus.connection import connect
from sluice.shared.protocol.transfers import Transfer
from tests.rig.client import Client
from tests.rig.reference import Versions, write_checkpoint
from tests.server import launched
from tests.support import free_port, running_redis, wait_for

P = list(range(1000, 1200))
P_BLOCKS, P_CACHED = 12, 192
BLOCK_BYTES = 8192
SERVICES = ("worker", "scheduler", "cache-transfer", "gateway")
FAULTY_SERVICE = (sys.executable, "-P", Path(__file__).with_name("faulty_service.py"))
FAULTY_WORKER = (sys.executable, "-P", Path(__file__).with_name("faulty_worker.py"))
# A tiny model recomputes faster than any transfer, so it must be told to fetch.
SETTINGS = {"device": "cpu", "num_device_blocks": 64, "max_num_seqs": 16, "kv_fetch": "always"}
# No transfer is late because the machine is slow. The fault `impatient` makes one so.
SETTINGS["kv_transfer_timeout"] = 600


def variables(**settings):
    own = {f"SLUICE_{name.upper()}": value for name, value in (SETTINGS | settings).items()}
    return own | {"OMP_WAIT_POLICY": "passive"}  # threads that spin would starve the other services


def host_gib(blocks):
    return blocks * BLOCK_BYTES / 2**30


def store_files(folder):
    return list(folder.glob("sluice-kv-v1/*/" + "?" * 64))


class Mesh(Client, Versions):
    def __init__(self, folder, hybrid=False, **settings):
        self.folder, self.port, self.hybrid = folder, free_port(), hybrid
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.redis_url, self.store = f"unix://{folder}/redis.sock", folder / "store"
        self._settings = {"kv_store": self.store, "swap_space": host_gib(256)} | settings
        self._settings |= {"data_dir": folder, "redis_url": self.redis_url}
        self.model = write_checkpoint(folder / "model", 0, hybrid=hybrid)
        self.seeds = {}  # by weight version
        self.servers, self._stacks = {}, {}
        self.commands = dict.fromkeys(("scheduler", "cache-transfer"), FAULTY_SERVICE)
        self.commands["worker"] = FAULTY_WORKER
        self.set_faults()

    def __enter__(self):
        try:
            for name in ("redis", *SERVICES):
                self.launch(name)
            self.wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        self.seeds[self.status()["weight_version"]] = 0
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._stacks)):
            self.kill(name)
        self.http.close()

    # Processes

    def launch(self, name):
        stack = self._stacks[name] = contextlib.ExitStack()
        if name == "redis":
            stack.enter_context(running_redis(self.folder / "redis.sock"))
            return
        command = self.commands.get(name)
        options = {"env": variables(**self._settings), "command": command, "port": self.port}
        self.servers[name] = stack.enter_context(launched(name, self.model, **options))

    @contextlib.contextmanager
    def second_replica(self, folder):
        """A scheduler and a worker with a data folder of their own."""
        env = variables(redis_url=self.redis_url, data_dir=folder, replica_id=1)
        try:
            with (
                launched("worker", self.model, env=env),
                launched("scheduler", self.model, env=env),
            ):
                both = [True, True]
                wait_for(lambda: [r["ready"] for r in self.status()["replicas"]] == both, "it", 120)
                yield
        finally:
            connect(self.redis_url).delete(redis_keys.replica_status("1"))

    def kill(self, name):
        if name in self.servers:
            self.servers[name].process.kill()
        self._stacks.pop(name).close()

    def restart(self, name):
        self.kill(name)
        self.launch(name)

    def take_logs(self):
        """What the services have written since the last call."""
        logs = [server.log() for server in self.servers.values()]
        for server in self.servers.values():
            server.log_path.write_bytes(b"")
        return "".join(logs)

    def process(self, name):
        return psutil.Process(self.servers[name].process.pid)

    def wait_until_up(self, healthy=True):
        if healthy:
            self.servers["gateway"].wait_until_healthy()
        pids = {name.replace("-", "_"): self.servers[name].process.pid for name in SERVICES[:-1]}

        def whole():
            replica = self.replica()
            return replica and replica["ready"] and replica["pids"] == pids

        wait_for(whole, "every service", 120)
        if healthy:
            self.wait_for_host_tier()

    # Transfers

    def set_faults(self, **faults):
        (self.folder / "faults.new").write_text(json.dumps(faults))
        (self.folder / "faults.new").replace(self.folder / "faults.json")

    def transfers(self, event, kind=None):
        """The transfers that were "delivered", "entered" or "ended" since `start_afresh`."""
        path = self.folder / "transfers.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        entries = (msgspec.json.decode(line, type=tuple[str, Transfer]) for line in lines)
        return [one for name, one in entries if name == event and kind in (None, one.kind)]

    def wait_for_transfer(self, event, kind):
        return wait_for(lambda: self.transfers(event, kind), f"a {kind} to have {event}")[0]

    def deliver_again(self, transfer):
        with celery_app(self.redis_url, "0") as app:
            app.send_task(TRANSFER_TASK, [msgspec.json.encode(transfer).decode()])

    # Requests and weights

    def start_afresh(self):
        """Leave the mesh awake, unpaused, on the first weights, with no fault or cached block."""
        self.set_faults()
        for path in ("/abort_requests", "/wake_up", "/resume", "cache/resume"):
            self.do(path)
        if self.seeds.get(self.status()["weight_version"]) != 0:
            self.update(0)
        self.do("cache/clear")
        self.wait_until_idle()
        (self.folder / "transfers.jsonl").unlink(missing_ok=True)
        return self

    def start_slowly(self, prompt, max_tokens):
        """A stream that has begun. Until `set_faults` is next called, its end is far off."""
        self.set_faults(step=0.05)
        return self.start(prompt, max_tokens).wait_for_tokens()

    def cached(self, prompt=P, **fields):
        """Serve a prompt, check the output, and return the tokens that came from a cache."""
        return self.checked(self.generate(prompt, **fields)).cached

    def put_in_every_tier(self, prompt=P, **fields):
        before = len(store_files(self.store))
        assert self.cached(prompt, **fields) == 0
        wait_for(lambda: len(store_files(self.store)) >= before + len(prompt) // 16, "the store")
        self.wait_for_saved(len(prompt) // 16)
