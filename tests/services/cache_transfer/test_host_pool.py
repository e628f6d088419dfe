"""The host tier's default size, and its growth."""

import pytest

from sluice.kernels.runtime.device import CpuDevice
from sluice.services.cache_transfer.host_pool import CHUNK_BYTES, GIB, HostPool, HostSize
from sluice.shared.cgroups import memory_limit
from sluice.shared.protocol.transfers import PoolHandle
from sluice.shared.settings import Settings
from tests.support import wait_for


def default_gib(memory, pool, cards=1, device="cuda", ranks=1, **flags):
    handle = PoolHandle("p", device, b"", int(pool * 1024), 1 << 20, (b"",) * (ranks - 1))
    return HostSize(Settings(model="m", **flags), memory * GIB, cards).beside(handle) / GIB


def test_the_default_follows_the_pool_and_the_replicas_part_of_the_memory():
    assert default_gib(memory=1500, pool=100) == 200
    assert default_gib(memory=120, pool=100) == 40
    assert default_gib(memory=120, pool=100, replicas=2) == 20
    assert default_gib(memory=120, pool=100, replicas=2, prefill_replicas=2) == 10
    assert default_gib(memory=1200, pool=100, cards=8) == 50
    assert default_gib(memory=1200, pool=400, cards=8, ranks=4) == 200
    assert default_gib(memory=120, pool=0.25) == 4
    assert default_gib(memory=16, pool=2, device="cpu", cards=8, replicas=2) == 1
    assert default_gib(memory=120, pool=100, swap_space=90) == 90


@pytest.mark.parametrize(
    ("line", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": "4096\n"}, 4096),
        ("0::/a/b", {"a/memory.max": "4096\n", "a/b/memory.max": "max\n"}, 4096),
        ("7:memory:/docker/1", {"memory/memory.limit_in_bytes": "8192\n"}, 8192),
    ],
)
def test_the_memory_is_that_of_the_tightest_cgroup(tmp_path, line, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == limit


class Card(CpuDevice):
    kind = "cuda"


def test_on_a_card_the_pool_grows_to_its_size_unless_memory_runs_short():
    pool = HostPool(Card(), 3 * CHUNK_BYTES + 4096, 4096)
    wait_for(lambda: pool.slots == 3 * CHUNK_BYTES // 4096 + 1, "the pool to grow")
    assert len(pool.view(pool.slots)) == 4096
    assert HostPool(CpuDevice(), 3 * CHUNK_BYTES, CHUNK_BYTES, spare=1 << 60).slots == 1
