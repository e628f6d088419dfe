"""Block keys, and the order of eviction."""

import random
import subprocess
import sys

import pytest

from sluice.services.scheduler.cache.block_keys import STRETCH, extend_keys, root_key
from sluice.services.scheduler.cache.blocks import BlockPool
from tests.server import environment

TOKENS = list(range(10))


def keys_of(tokens=TOKENS, salt="", digest="weights", layout="layout", generation=0):
    keys = []
    extend_keys(keys, root_key(digest, layout, generation), salt, tokens, 4)
    return keys


def test_a_key_depends_on_all_that_its_kv_does():
    changes = [{"salt": "a"}, {"digest": "other"}, {"layout": "other"}, {"generation": 1}]
    changes += [{"tokens": [9, *TOKENS[1:]]}, {}]
    assert len({key for change in changes for key in keys_of(**change)}) == 2 * len(changes)


def test_keys_cover_full_blocks_and_grow_with_the_tokens():
    keys = keys_of(TOKENS[:7])
    assert len(keys) == 1
    extend_keys(keys, root_key("weights", "layout", 0), "", TOKENS, 4)
    assert keys == keys_of()


def test_long_prompts_get_the_keys_that_they_would_token_by_token():
    """Their stretches are remembered, which must not mix up prompts that differ further up."""
    root, tokens = root_key("weights", "layout", 0), list(range(4 * 2 * STRETCH + 9))
    for salt, prompt in [("", tokens), ("", tokens), ("a", tokens), ("", [7, *tokens[1:]])]:
        grown = []
        for length in range(len(prompt) + 1):
            extend_keys(grown, root, salt, prompt[:length], 4)
            assert keys_of(prompt[:length], salt) == grown
        assert len(grown) == len(prompt) // 4


def test_a_key_is_the_same_in_another_process():
    code = (
        "from sluice.services.scheduler.cache.block_keys import *; keys = [];"
        f"extend_keys(keys, root_key('weights', 'layout', 0), 'a', {TOKENS}, 4); print(keys)"
    )
    env = environment({"PYTHONHASHSEED": 12345})
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() == str(keys_of(salt="a"))


def cached(pool, *keys):
    blocks = [pool.allocate() for _ in keys]
    for block, key in zip(blocks, keys, strict=True):
        pool.publish(block, key)
    pool.release(blocks)
    return blocks


def test_empty_blocks_go_first_then_the_oldest_prefix_from_its_end():
    pool = BlockPool(5)
    old, new = cached(pool, b"a", b"b"), cached(pool, b"c", b"d")
    assert [pool.allocate() for _ in range(5)] == [5, old[1], old[0], new[1], new[0]]
    assert pool.match([b"a"]) == []


def test_a_hit_makes_a_prefix_young_and_a_held_block_is_never_evicted():
    pool = BlockPool(3)
    (first,), (second,), (third,) = cached(pool, b"a"), cached(pool, b"b"), cached(pool, b"c")
    pool.hold([first, third])
    pool.release([first])
    assert [pool.allocate() for _ in range(pool.num_free)] == [second, first]
    assert pool.match([b"c"]) == [third]


def test_the_first_copy_of_a_block_wins():
    pool = BlockPool(2)
    blocks = cached(pool, b"a", b"a")
    assert (pool.match([b"a"]), pool.num_cached, pool.num_free) == (blocks[:1], 1, 2)


@pytest.mark.parametrize("seed", range(5))
def test_the_next_victims_are_known_however_many_blocks_are_passed_over(seed):
    dice, pool, keys = random.Random(seed), BlockPool(200), [b""]
    blocks = [pool.allocate() for _ in range(200)]
    for block in blocks:
        pool.publish(block, key := b"%d" % block, dice.choice(keys[-4:]))
        keys.append(key)
    pool.release(dice.sample(blocks, 200))
    for _ in range(10):
        for key in pool.next_victims(20):
            assert pool.victim() == key
            pool.evict()
    assert pool.num_empty == 200
