"""The identity of a request's sender, and the hashes of its API key."""

from hashlib import sha256

from msgspec import Struct

# The owners that `sluice keys` did not make. Each is also its own name in the usage.
NO_KEY, API_KEY, ADMIN_KEY = BUILT_IN = "no-key", "api-key", "admin-key"


class Caller(Struct, frozen=True):
    """The owner of an API key: its id, its prefix-cache salt and its rate limits."""

    id: str  # owns files, batches and usage
    # Goes before each cache salt. It is secret, so those who have none cannot spell another's.
    salt: str = ""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None


def digest_of(secret: bytes) -> str:
    """Hash a key for storing. It is 256 random bits, so a slow hash would add nothing."""
    return sha256(secret).hexdigest()


def salt_of(digest: str) -> str:
    return sha256(b"cache salt" + digest.encode()).hexdigest()[:32]
