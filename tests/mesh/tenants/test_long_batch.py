"""A batch across a kill of the whole server. BATCH_LINES=50000 makes it the long run."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest

from tests.mesh.tenants.support import Tenant, request_line, sluice_keys, total_of, usage_of
from tests.rig.mesh import variables
from tests.rig.reference import write_checkpoint
from tests.server import serving
from tests.support import kill

LINES = int(os.environ.get("BATCH_LINES", 2000))
FILE_BYTES = min(LINES * 40_000, 190 * 10**6)
GROWTH_BYTES = 64 * 2**20  # less than the file


class Watch:
    """The most memory that the gateway held, by the kernel's count, beyond what it started with."""

    def __init__(self, server):
        self.processes = [psutil.Process(server.process.pid)]
        self.processes += self.processes[0].children(recursive=True)
        (self._gateway,) = (p for p in self.processes if "gateway" in p.cmdline())
        self._start = self._gateway.memory_info().rss

    def growth(self):
        status = Path(f"/proc/{self._gateway.pid}/status").read_text()
        peak = status.partition("VmHWM:")[2].split()[0]
        return int(peak) * 1024 - self._start


@pytest.mark.timeout(300 + LINES // 10)
def test_each_line_is_answered_once_in_bounded_memory_across_a_kill(tmp_path):
    model = write_checkpoint(tmp_path / "model", 0)
    path, folder = tmp_path / "requests.jsonl", ("--data-dir", tmp_path / "data")
    bad = range(7, LINES, 1000)
    body = {"max_tokens": 4, "ignore_eos": True, "user": "x" * (FILE_BYTES // LINES - 200)}
    with path.open("w") as file:
        for n in range(LINES):
            if n == LINES - 1:  # so that no machine is done before the kill
                body["max_tokens"] = 500
            line = request_line(n, prompt=[5 + n % 900, 6], return_token_ids=True, **body)
            print("oops" if n in bad else line, file=file)
    key = sluice_keys("create", "bulk", *folder).stdout.strip()
    env = variables(max_num_seqs=64, num_device_blocks=256, swap_space=0)
    patience, began = 120 + LINES // 20, time.monotonic()

    def wait(holder, until):
        return holder.wait(batch, lambda now: until(now) or time.sleep(0.1), patience)

    with serving(model, *folder, env=env) as server:
        holder, watch = Tenant(server.url, key), Watch(server)
        with path.open("rb") as file:
            batch = holder.start(file)
        before = wait(holder, lambda now: now.request_counts.completed >= LINES // 4)
        growths = [watch.growth()]
        kill(*watch.processes)
    with serving(model, *folder, env=env) as server:
        holder, watch = Tenant(server.url, key), Watch(server)
        resumed = holder.openai.batches.retrieve(batch.id).request_counts.completed
        assert before.request_counts.completed <= resumed < LINES - len(bad)
        batch = wait(holder, lambda now: now.status != "in_progress")
        answers, errors = holder.lines(batch.output_file_id), holder.lines(batch.error_file_id)
        growths.append(watch.growth())

    good = [n for n in range(LINES) if n not in bad]
    assert (batch.status, batch.request_counts.completed) == ("completed", len(good))
    assert [line["custom_id"] for line in answers] == list(map(str, good))
    replies = [line["response"]["body"] for line in answers]
    assert [r["choices"][0]["prompt_token_ids"][0] for r in replies] == [5 + n % 900 for n in good]
    assert [line["error"]["line"] for line in errors] == [n + 1 for n in bad]
    rows = json.loads(sluice_keys("usage", "--format", "json", *folder).stdout)
    assert total_of(rows) == usage_of(replies)
    print(
        f"{LINES} lines, {path.stat().st_size} bytes, killed at {resumed}, "
        f"{time.monotonic() - began:.0f} s, grew by {[size >> 20 for size in growths]} MiB"
    )
    assert max(growths) < GROWTH_BYTES
