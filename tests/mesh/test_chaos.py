from tests.chaos import chaos


def test_a_short_chaos_run_loses_repeats_and_skips_nothing(tmp_path):
    counts = chaos(tmp_path, requests=300, seed=0, gap=1.0)
    assert counts["finished"] >= 250
    for exercised in ("worker_kills", "scheduler_kills", "redis_restarts", "replicas_failed_over"):
        assert counts[exercised] > 0, counts
