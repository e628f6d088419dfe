"""Sampling masks and routed experts in the peers' forms, written a part at a time."""

from binascii import b2a_base64
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from sluice.services.gateway.generation.deltas import RoutedExperts
from sluice.services.gateway.http.lazy_json import WRITE_BYTES, LazyJson, array_parts, encode
from sluice.services.gateway.inputs.replay import WantedMasks
from sluice.services.gateway.routing.prefixes import SharedPrefix
from sluice.shared.protocol.messages import Extras
from sluice.shared.replay import mask_ids

INT32 = np.dtype("<i4")
IDS_A_PART = 2**14
ITEMS_A_PART = WRITE_BYTES // 16 * 3  # of an array. Whole triples, so that base64 parts join
NPY_HEADER_BYTES = 192  # a multiple of 64, as the format asks, and of 3
USERS_TO_KEEP = 4  # of a prefix, whose base64 is then made once. They have paid for its memory


def mask_lists(masks: list[Extras], wanted: WantedMasks) -> Iterator[list[list[int]]]:
    """Yield each token's ids, in runs that are small enough to hold as Python's numbers."""
    run = max(IDS_A_PART // wanted.most_ids, 1)
    for first in range(0, len(masks), run):
        yield [mask_ids(one.mask, wanted.vocab_size).tolist() for one in masks[first : first + run]]


def masks_as_lists(masks: list[Extras], wanted: WantedMasks) -> Any:
    """vLLM's and SGLang's form: a list of ids for each token."""
    return LazyJson(array_parts([encode(run)[1:-1]] for run in mask_lists(masks, wanted)))


def masks_as_base64(masks: list[Extras], wanted: WantedMasks) -> tuple[Any, Any]:
    """slime's form: all the ids end to end, and where each token's begin and the last's end."""
    offsets = [0]

    def ids() -> Iterator[np.ndarray]:
        for one in masks:
            own = mask_ids(one.mask, wanted.vocab_size)
            offsets.append(offsets[-1] + len(own))
            yield own

    def ends() -> Iterator[np.ndarray]:  # written after the ids, which count them
        yield np.array(offsets, INT32)

    return _string(_base64(ids(), INT32)), _string(_base64(ends(), INT32))


def experts_as_int32(routed: RoutedExperts) -> Any:
    """SGLang's form: base64 of [tokens, layers, chosen] in int32."""
    return _string(_experts(routed, INT32))


def experts_as_npy(routed: RoutedExperts) -> Any:
    """vLLM's form: base64 of a .npy file of that shape, in 8 or 16 bits."""
    dtype, shape = routed.shape.dtype, (routed.tokens, routed.shape.layers, routed.shape.chosen)
    fields = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode()
    length = NPY_HEADER_BYTES - 10
    header = b"\x93NUMPY\1\0%b%b\n" % (length.to_bytes(2, "little"), fields.ljust(length - 1))
    return _string(chain([b2a_base64(header, newline=False)], _experts(routed, dtype)))


def experts_as_object(routed: RoutedExperts, wide: str) -> Any:
    """prime-rl's and SkyRL's form. Its type is uint8 if every id fits, and else `wide`."""
    shape = routed.shape
    parts = (np.frombuffer(data, shape.dtype) for data in (routed.prefix, routed.own))
    fits = shape.dtype == np.uint8 or all(part.max(initial=0) < 256 for part in parts)
    dtype = np.dtype(np.uint8 if fits else wide)
    return {
        "data": _string(_experts(routed, dtype)),
        "shape": (routed.tokens, shape.layers, shape.chosen),
        "start": routed.start,
        "dtype": dtype.name,
    }


def _experts(routed: RoutedExperts, dtype: np.dtype) -> Iterator[bytes]:
    prefix, own = (np.frombuffer(data, routed.shape.dtype) for data in (routed.prefix, routed.own))
    if isinstance(routed.prefix, SharedPrefix) and routed.prefix.users >= USERS_TO_KEEP:
        whole, kept = len(prefix) // 3 * 3, routed.prefix.encoded
        for first in range(0, whole, ITEMS_A_PART):
            if (dtype.str, first) not in kept:
                kept[dtype.str, first] = _encoded(prefix[:whole][first:][:ITEMS_A_PART], dtype)
            yield kept[dtype.str, first]
        prefix = prefix[whole:]
    yield from _base64([prefix, own], dtype)


def _base64(arrays: Iterable[np.ndarray], dtype: np.dtype) -> Iterator[bytes]:
    """Encode arrays end to end, as this type."""
    waiting, size = [], 0
    for array in arrays:
        for first in range(0, len(array), ITEMS_A_PART):
            waiting.append(array[first : first + ITEMS_A_PART])
            if (size := size + len(waiting[-1])) >= ITEMS_A_PART:
                joined = np.concatenate(waiting)
                yield _encoded(joined[:ITEMS_A_PART], dtype)
                waiting, size = [joined[ITEMS_A_PART:]], size - ITEMS_A_PART
    if size:
        yield _encoded(np.concatenate(waiting), dtype)


def _encoded(values: np.ndarray, dtype: np.dtype) -> bytes:
    return b2a_base64(values.astype(dtype, copy=False).data, newline=False)


def _string(parts: Iterable[bytes]) -> LazyJson:
    return LazyJson(chain([b'"'], parts, [b'"']))
