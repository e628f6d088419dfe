"""`pytest --lanes=N` runs the tests in N processes, and reports them as one run.

A GPU host may have neither pytest-xdist nor a network, so this needs pytest alone. Each lane
starts with a run of neighbouring tests, which share fixtures and compiled kernels. A lane that has
finished takes the later half of the longest run that is left, so no table of times is kept.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict, deque
from multiprocessing.connection import Connection, Pipe, wait

import pytest

DESCRIPTOR = "PYTEST_LANE_DESCRIPTOR"
STOP_TIMEOUT = 30


def pytest_addoption(parser):
    parser.addoption("--lanes", type=int, default=0, help="run the tests in this many processes")
    parser.addoption(
        "--deal",
        choices=["files", "tests"],
        default="files",
        help="what a lane takes at a time. With 'tests', a failure gives its lane a new process",
    )
    parser.addoption(
        "--lane-timeout",
        type=float,
        default=float("inf"),
        help="abort a lane that is silent for this many seconds, as behind a kernel that hangs",
    )


def pytest_configure(config):
    if descriptor := os.environ.pop(DESCRIPTOR, None):
        config.pluginmanager.register(LaneProcess(config, int(descriptor)))
    elif config.option.lanes > 0 and not config.option.collectonly:
        config.pluginmanager.register(Dealer(config))


class LaneProcess:
    """The plugin in a lane's process. It asks the dealer for tests, and sends it their reports."""

    def __init__(self, config, descriptor):
        os.set_inheritable(descriptor, False)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        self._config, self._dealer = config, Connection(descriptor)
        self._items, self._next = {}, None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        self._items = {item.nodeid: item for item in session.items}
        self.listchain()
        while item := self._next:
            self._next = None
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=self)
        return True

    def listchain(self):
        """Take the next test, and return its parents, whose fixtures pytest then keeps.

        pytest asks this of `nextitem` at a teardown. Taken earlier, a test could wait behind a
        slow one while other lanes stood idle.
        """
        self._dealer.send(("next", None))
        nodeid = self._dealer.recv()
        self._next = nodeid and self._items[nodeid]
        return self._next.listchain() if self._next else []

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._dealer.send(("report", data))

    def pytest_warning_recorded(self, warning_message, when, nodeid):
        if when == "runtest":
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            place = warning_message.filename, warning_message.lineno
            self._dealer.send(("warning", (text, *place, nodeid)))


class Lane:
    """The dealer's side of a lane: its process, and the tests that it has been dealt."""

    def __init__(self, config):
        self._config = config
        self.batches = deque()  # lists of tests, which another lane may take
        self.batch = deque()  # what is left of the one that it has begun
        self.running = deque()  # a test, and during its teardown the next one too
        self.reports = []  # of the running test
        self.start()

    def start(self):
        self.connection, theirs = Pipe()
        self.failed = self.dismissed = False
        self.heard_at = time.monotonic()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pytest", *self._config.invocation_params.args],
                cwd=self._config.invocation_params.dir,
                env=os.environ | {DESCRIPTOR: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C comes through the dealer, and so only once
            )

    def finish(self):
        """Wait for the process to end. Return its exit status and last output, as text."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT)
        self.process.kill()
        self.connection.close()
        with self._log as log:
            log.seek(0)
            output = log.read()[-8000:].decode(errors="replace")
        return f"The lane's process ended with status {self.process.wait()}:\n{output}"


class Dealer:
    """The plugin in the first process. It runs no test, but deals them out and shows reports."""

    def __init__(self, config):
        self._config, self._hook = config, config.hook
        self._by_test = config.option.deal == "tests"
        self._lanes = []  # those with a process

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # `timeout` gets a summary too
        self._lanes = [Lane(self._config) for _ in range(self._config.option.lanes)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed and not self._config.option.continue_on_collection_errors:
            raise session.Interrupted("errors during collection")
        self._deal(session.items)
        while self._lanes and not session.shouldfail:
            ready = wait([lane.connection for lane in self._lanes], timeout=1)
            for lane in [lane for lane in self._lanes if lane.connection in ready]:
                try:
                    self._handle(lane, *lane.connection.recv())
                except (EOFError, ConnectionError):
                    self._replace(lane)
            oldest = time.monotonic() - self._config.option.lane_timeout
            for lane in [lane for lane in self._lanes if lane.running and lane.heard_at < oldest]:
                lane.process.send_signal(signal.SIGABRT)  # at which pytest prints where it stands
                self._replace(lane)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self):
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        for lane in self._lanes:
            lane.process.send_signal(signal.SIGINT)
            if lane.running:
                terminal.write(f"\nUnfinished: {lane.running[0].nodeid}")
        for lane in self._lanes:
            lane.finish()

    def _deal(self, items):
        by_key = defaultdict(list)
        for item in items:
            by_key[item.nodeid if self._by_test else item.path].append(item)
        for index, batch in enumerate(by_key.values()):
            self._lanes[index * len(self._lanes) // len(by_key)].batches.append(batch)

    def _handle(self, lane, kind, data):
        lane.heard_at = time.monotonic()
        if kind == "next":
            # After an illegal access, say, every later use of the card would fail in that process.
            item = None if lane.failed and self._by_test else self._next_for(lane)
            lane.dismissed = item is None
            lane.running += [item] if item else []
            lane.connection.send(item and item.nodeid)
        elif kind == "report":
            report = self._hook.pytest_report_from_serializable(config=self._config, data=data)
            self._record(lane, report)
        else:
            text, filename, line, nodeid = data
            message = warnings.WarningMessage(text, UserWarning, filename, line)
            self._hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": "runtest",
                    "nodeid": nodeid,
                    "location": None,
                }
            )

    def _next_for(self, lane):
        if not lane.batch and not lane.batches:
            longest = max((other.batches for other in self._lanes), key=len)
            lane.batches.extendleft([longest.pop() for _ in range((len(longest) + 1) // 2)])
        if not lane.batch and lane.batches:
            lane.batch += lane.batches.popleft()
        return lane.batch.popleft() if lane.batch else None

    def _record(self, lane, report):
        """A test's reports are shown together, so that two lanes' lines do not mix."""
        lane.failed |= report.failed
        lane.reports.append(report)
        if report.when == "teardown":
            item = lane.running.popleft()
            self._hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
            while lane.reports:
                self._hook.pytest_runtest_logreport(report=lane.reports.pop(0))
            self._hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _replace(self, lane):
        """Fail the test that a lane's process died in, and start another if tests are left."""
        self._lanes.remove(lane)
        ending = lane.finish()
        if lane.running:
            item = lane.running[0]
            crash = pytest.TestReport(item.nodeid, item.location, {}, "failed", ending, "teardown")
            self._record(lane, crash)
            lane.batch.extendleft(lane.running)
            lane.running.clear()
        elif not lane.dismissed:
            pytest.exit(ending, pytest.ExitCode.INTERNAL_ERROR)
        if lane.batch or any(other.batches for other in [lane, *self._lanes]):
            lane.start()
            self._lanes.append(lane)
