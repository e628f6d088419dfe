from tests.soak import soak


def test_a_short_soak_finds_nothing_stale_lost_or_stuck(tmp_path):
    counts = soak(tmp_path, operations=200, seed=0)
    assert counts["operations"] >= 200
    for exercised in (
        "updates",
        "across_an_update",
        "across_a_swap",
        "cached_tokens",
        "loads",
        "repeats",
    ):
        assert counts[exercised] > 0, counts
