"""Sampling masks and routed experts in the peers' forms, written a part at a time."""

from binascii import b2a_base64
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from sluice.services.gateway.generation.deltas import RoutedExperts
from sluice.services.gateway.http.lazy_json import (
    WRITE_BYTES,
    LazyJson,
    array_parts,
    encode,
    in_bulk,
)
from sluice.services.gateway.inputs.replay import WantedMasks
from sluice.services.gateway.routing.prefixes import SharedPrefix
from sluice.shared.protocol.messages import Extras
from sluice.shared.replay import bitmap_words, mask_ids

INT32 = np.dtype("<i4")
IDS_A_PART = 2**14
ITEMS_A_PART = WRITE_BYTES // 16 * 3  # of an array. Whole triples, so that base64 parts join
NPY_HEADER_BYTES = 192  # a multiple of 64, as the format asks, and of 3
FEW_MASKS = 4  # as a stream's chunk has, for which arrays cost more than they save


def mask_lists(masks: list[Extras], wanted: WantedMasks) -> Iterator[list[list[int]]]:
    """Yield each token's ids, in runs that are small enough to hold as Python's numbers."""
    for run in _runs(masks, wanted):
        yield [mask_ids(one.mask, wanted.vocab_size).tolist() for one in run]


def masks_as_lists(masks: list[Extras], wanted: WantedMasks) -> Any:
    """vLLM's and SGLang's form: a list of ids for each token."""
    if len(masks) <= FEW_MASKS:
        return LazyJson(array_parts([encode(run)[1:-1]] for run in mask_lists(masks, wanted)))
    runs = (_listed(run, wanted.vocab_size) for run in _runs(masks, wanted))
    return LazyJson(array_parts([b"[", run, b"]"] for run in runs))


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


def _runs(masks: list[Extras], wanted: WantedMasks) -> Iterator[list[Extras]]:
    size = max(IDS_A_PART // wanted.most_ids, 1)
    return (masks[first : first + size] for first in range(0, len(masks), size))


def _listed(masks: list[Extras], vocab_size: int) -> bytes:
    """Write masks as `1,2],[3,4`, by looking each id's digits up. No mask is empty."""
    bitmap_bytes, border = 4 * bitmap_words(vocab_size), np.array(vocab_size, INT32).tobytes()
    each = [
        one.mask if len(one.mask) < bitmap_bytes else mask_ids(one.mask, vocab_size).tobytes()
        for one in masks
    ]
    ids = np.frombuffer(border.join(each), INT32)
    cells = _id_cells(vocab_size).take(ids)
    firsts = np.append(0, np.flatnonzero(ids == vocab_size) + 1)
    cells.view(np.uint8)[firsts * cells.itemsize] = 0  # their commas
    return cells.tobytes().translate(None, b"\0")


@cache
def _id_cells(vocab_size: int) -> np.ndarray:
    """Return a comma and each id, padded with zeros, and last what stands between two lists."""
    ids, width = np.arange(vocab_size, dtype=INT32), max(len(str(vocab_size)) + 1, 8)
    cells = np.zeros((vocab_size + 1, width), np.uint8)
    cells[:-1, 0], cells[0, -1], cells[-1, :3] = ord(","), ord("0"), list(b"],[")
    for place in range(len(str(vocab_size))):
        cells[10**place : -1, -1 - place] = ids[10**place :] // 10**place % 10 + ord("0")
    return cells.view(f"S{width}")[:, 0]


def _experts(routed: RoutedExperts, dtype: np.dtype) -> Iterator[bytes]:
    items = (len(routed.prefix) + len(routed.own)) // routed.shape.dtype.itemsize
    return in_bulk(4 * -(-items * dtype.itemsize // 3), _expert_parts(routed, dtype))


def _expert_parts(routed: RoutedExperts, dtype: np.dtype) -> Iterator[bytes]:
    prefix, own = (np.frombuffer(data, routed.shape.dtype) for data in (routed.prefix, routed.own))
    shared = routed.prefix.encodings if isinstance(routed.prefix, SharedPrefix) else None
    if shared and shared.users >= max(dtype.itemsize, 2):  # so many have paid for its memory
        whole, step = len(prefix) // 3 * 3, WRITE_BYTES // (4 * dtype.itemsize) * 3
        for first in range(0, whole, step):
            if (key := (dtype.str, first)) not in shared.parts:
                shared.parts[key] = _encoded(prefix[:whole][first:][:step], dtype)
            yield shared.parts[key]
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
    if values.dtype != np.uint8 or dtype != INT32 or len(values) % 3:
        return b2a_base64(values.astype(dtype, copy=False).data, newline=False)
    # Three small ids make four groups of letters: one for each id, and one of zeros.
    groups = np.full((len(values) // 3, 4), int.from_bytes(b"AAAA"), np.uint32)
    for place, letters in enumerate(_letters_of_ids()):
        groups[:, place] = letters.take(values[place::3])
    return groups.tobytes()


@cache
def _letters_of_ids() -> np.ndarray:
    """Return the four letters of base64 that each id below 256 gives, at each place in three."""
    triples = np.arange(256, dtype=INT32).repeat(3)
    groups = np.frombuffer(b2a_base64(triples.data, newline=False), np.uint32)
    return groups.reshape(256, 4).T[:3].copy()


def _string(parts: Iterable[bytes]) -> LazyJson:
    return LazyJson(chain([b'"'], parts, [b'"']))
