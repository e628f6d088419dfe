"""A block's key: a hash chained over everything that its KV depends on, the same in any process."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256

import msgspec

from sluice.services.scheduler.request import Request
from sluice.shared.protocol.attachments import Attachment

STRETCH = 32  # blocks whose keys are remembered together


def root_key(weights_digest: str, cache_layout: str, generation: int) -> bytes:
    return sha256(msgspec.msgpack.encode([weights_digest, cache_layout, generation])).digest()


def tail_key(root: bytes, request: str) -> bytes:
    """The key of a prompt's partial last block, in the one handoff that it belongs to."""
    return sha256(root + b"p" + request.encode()).digest()


def update_keys(request: Request, root: bytes, size: int) -> None:
    """Give a request the key of each full block of its tokens."""
    extend_keys(request.keys, root, request.salt, request.tokens, size, request.attachments)


def extend_keys(
    keys: list[bytes],
    root: bytes,
    salt: str,
    tokens: list[int],
    size: int,
    attachments: Sequence[Attachment] = (),
) -> None:
    """Append the keys of the full blocks of `tokens` that `keys` does not cover yet.

    An adapter or an image enters the chain at the block that holds its start.
    """
    # The letters keep a salt or an attachment from ever being taken for a block of tokens.
    key = keys[-1] if keys else sha256(root + b"s" + salt.encode()).digest()
    for attachment in attachments:
        if len(keys) <= (block := attachment.start // size) < len(tokens) // size:
            key = _extend(keys, key, tokens[len(keys) * size : block * size], size)
            key = sha256(key + b"a" + msgspec.msgpack.encode(attachment)).digest()
    _extend(keys, key, tokens[len(keys) * size :], size)


def _extend(keys: list[bytes], key: bytes, tokens: list[int], size: int) -> bytes:
    """Append the keys that follow `key`, and return the last."""
    data, stride = array("i", tokens).tobytes(), 4 * size
    if len(data) < STRETCH * stride:  # as in decoding
        keys += (added := _chain(key, data, stride))
        return added[-1] if added else key
    for start in range(0, len(data) - stride + 1, STRETCH * stride):
        stretch = data[start : start + STRETCH * stride]
        keys += (_chain if len(stretch) < STRETCH * stride else _known_chain)(key, stretch, stride)
        key = keys[-1]
    return key


def _chain(key: bytes, data: bytes, stride: int) -> list[bytes]:
    keys = []
    for end in range(stride, len(data) + 1, stride):
        key = sha256(key + b"t" + data[end - stride : end]).digest()
        keys.append(key)
    return keys


_known_chain = lru_cache(256)(_chain)  # a rollout's requests come together, with one prompt
