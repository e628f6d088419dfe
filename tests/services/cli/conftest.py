import pytest
import redis

from tests.services.cli.support import write_tiny_model
from tests.support import free_port


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, smollm2_folder):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), smollm2_folder)


@pytest.fixture
def redis_port(redis_url):
    """The Redis of `redis_url` also listens on this port of 127.0.0.1, with no password."""
    with redis.Redis.from_url(redis_url) as client:
        client.config_set("bind", "127.0.0.1")
        client.config_set("port", port := free_port())
    return port
