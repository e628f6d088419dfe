import redis

from sluice.shared.bus import redis_keys
from sluice.shared.bus.celery import TRANSFER_TASK, celery_app
from tests.support import running_redis


def test_a_task_reaches_a_socket_with_an_odd_path_a_password_and_a_database(tmp_path, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    with running_redis(tmp_path / "a b;#"):
        redis.Redis(unix_socket_path=str(tmp_path / "a b;#")).config_set("requirepass", "p@s;s/")
        url = f"unix://:p%40s%3Bs%2F@{tmp_path}/a%20b%3B%23?db=2"
        with celery_app(url, "0") as app:
            app.send_task(TRANSFER_TASK, ["text"])
        assert redis.Redis.from_url(url).llen(redis_keys.transfer_queue("0")) == 1
