"""What a step reports besides tokens: long lists of top logprobs, sampling masks, routed experts.

A step in which no row asks for any launches nothing here, and takes no memory.

A token carries the routed experts of the position before it, whose logits it was drawn from. An
output's first token carries those of its prompt. So a request that is preempted or moved needs no
record of what it has been sent.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from sluice.kernels.runtime.device import Device, Memory
from sluice.kernels.state.rows import SHORT_TOP_LOGPROBS, Mask, PlanError, Rows, Step
from sluice.shared.protocol.messages import MAX_TOP_LOGPROBS, Admit, Extras, Result
from sluice.shared.replay import bitmap_words

NOT_ASKED = -1


class PinnedArrays:
    """One step's int32 arrays in pinned memory, by name. Each grows to the most that it needs."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory: dict[str, Memory] = {}

    def empty(self, name: str, *shape: int) -> np.ndarray:
        size, memory = math.prod(shape), self._memory.get(name)
        if memory is None or memory.nbytes < 4 * size:
            memory = self._memory[name] = self._device.pinned(4 << max(size.bit_length(), 10))
        return memory.host_view(np.int32)[:size].reshape(shape)

    def copy(self, name: str, values: np.ndarray) -> np.ndarray:
        array = self.empty(name, *values.shape)
        array[:] = values
        return array


@dataclass
class LongTops:
    """The lists of top logprobs that do not fit the entries of `drawn` or `scores`."""

    counts: np.ndarray  # by entry; 0 where the list fits
    out: np.ndarray

    @classmethod
    def of(cls, wanted: np.ndarray, arrays: PinnedArrays, name: str) -> "LongTops | None":
        if not (is_long := wanted > SHORT_TOP_LOGPROBS).any():
            return None
        out = arrays.empty(name, len(wanted), 2 * MAX_TOP_LOGPROBS)
        return cls(arrays.copy(f"{name} counts", wanted * is_long), out)


@dataclass
class StepMasks:
    """Where each run's sampling mask goes. Runs that ask for none share an empty one."""

    places: np.ndarray
    out: np.ndarray

    def read(self, runs: np.ndarray) -> tuple[list[bytes], list[float]]:
        starts, rooms = self.places[runs].T
        first = starts + Mask.IDS
        ends = first + np.minimum(self.out[starts + Mask.COUNT], rooms)
        logprobs = self.out.view(np.float32)[starts + Mask.LOGPROB].tolist()
        return _cut(self.out, 4 * first, 4 * ends), logprobs


@dataclass
class StepRoutes:
    """The slots whose routed experts a step reads out, and which of them each run gets."""

    slots: np.ndarray
    out: np.ndarray
    token_bytes: int
    own: np.ndarray  # [runs, 2]: a range of the slots
    shared: np.ndarray  # [prefixes, 2]: those of each cached prefix
    prefix_of: dict[int, int] = field(default_factory=dict)  # by run

    def read(self, runs: np.ndarray) -> tuple[list[bytes], list[bytes]]:
        """Return each run's own experts, and those of each prefix."""
        data = np.ascontiguousarray(self.out.view(np.uint8)[:, : self.token_bytes])
        own, shared = (ranges.T * self.token_bytes for ranges in (self.own[runs], self.shared))
        return _cut(data, *own), _cut(data, *shared)


@dataclass
class StepExtras:
    """All that a step's rows ask for besides tokens, with the memory that it comes back in."""

    tops: LongTops | None
    masks: StepMasks | None
    routes: StepRoutes | None

    def add_to(self, result: Result, runs: np.ndarray) -> None:
        """Give a result, whose tokens are those of these runs, its extras."""
        if not (self.masks or self.routes):
            return
        nothing = [b""] * len(runs)
        masks, logprobs = self.masks.read(runs) if self.masks else (nothing, [0.0] * len(runs))
        experts, result.prefixes = self.routes.read(runs) if self.routes else (nothing, [])
        result.extras = list(map(Extras, masks, logprobs, experts))
        if self.routes and (prefix_of := self.routes.prefix_of):
            for run, extras in zip(runs.tolist(), result.extras, strict=True):
                extras.prefix = prefix_of.get(run, b"")


class RowExtras:
    """Tracks what each row asks for besides tokens, and lays that out for each step."""

    def __init__(self, rows: Rows, vocab_size: int) -> None:
        self._rows, self._words = rows, bitmap_words(vocab_size)
        self._asking: dict[int, Admit] = {}  # by row
        self._mask_room = np.zeros(rows.bounds.rows, np.int32)
        self._prompt_length = np.zeros(rows.bounds.rows, np.int32)  # NOT_ASKED: wants no experts

    def reset(self) -> None:
        self._asking.clear()

    def admit(self, admit: Admit) -> None:
        params, row = admit.params, admit.row
        # With no record of the experts, none are sent, and the gateway says why.
        wants_routes = params.routed_from is not None and self._rows.bounds.routes is not None
        if not 0 <= (params.routed_from or 0) <= admit.prompt_length:
            raise PlanError(f"row {row} asks for routed experts from outside its prompt")
        most_ids = (params.top_k or self._words) if params.temperature else 1
        self._mask_room[row] = min(most_ids, self._words) if params.sampling_mask else 0
        self._prompt_length[row] = admit.prompt_length if wants_routes else NOT_ASKED
        if params.sampling_mask or wants_routes or params.top_logprobs > SHORT_TOP_LOGPROBS:
            self._asking[row] = admit

    def release(self, row: int) -> None:
        self._asking.pop(row, None)

    def assign(self, step: Step, tops: np.ndarray, arrays: PinnedArrays) -> StepExtras | None:
        """Lay out a step's extras. `tops` is how many top logprobs each run wants."""
        if not self._asking:
            return None
        draws = self._rows.draws(step)
        return StepExtras(
            LongTops.of(tops * draws, arrays, "drawn tops"),
            self._masks(self._mask_room[step.rows] * draws, arrays),
            self._routes(step, draws & (self._prompt_length[step.rows] != NOT_ASKED), arrays),
        )

    def _masks(self, rooms: np.ndarray, arrays: PinnedArrays) -> StepMasks | None:
        if not rooms.any():
            return None
        sizes = np.where(rooms > 0, Mask.IDS + rooms, 0)
        ends = Mask.IDS + np.cumsum(sizes)
        out = arrays.empty("masks", int(ends[-1]))
        out[: Mask.IDS] = 0
        places = np.stack([np.where(rooms > 0, ends - sizes, 0), rooms], axis=1)
        return StepMasks(arrays.copy("mask places", places), out)

    def _routes(self, step: Step, asks: np.ndarray, arrays: PinnedArrays) -> StepRoutes | None:
        if not asks.any():
            return None
        shape = self._rows.bounds.routes
        assert shape
        # Only the device knows where a decoding row has got to, so its slot is named by its token.
        slots, size = [~(step.starts + step.counts - 1)], len(step.rows)
        own = np.arange(size)[:, None] + np.outer(asks, [0, 1])
        shared: dict[tuple[int, ...], tuple[int, int, int]] = {}
        prefix_of = {}

        def append(row: int, start: int, end: int) -> tuple[int, int]:
            nonlocal size
            slots.append(self._rows.slots(row, start, end))
            size += end - start
            return size - (end - start), size

        for run in np.flatnonzero(asks & (step.contexts == self._prompt_length[step.rows])):
            admit = self._asking[step.rows[run]]
            start, cached = admit.params.routed_from or 0, admit.cached
            own[run] = append(admit.row, max(start, cached), admit.prompt_length)
            if start < cached:  # a rollout group's prompt is read, and sent, once
                key = start, *admit.blocks[: cached // self._rows.bounds.block_size]
                if key not in shared:
                    shared[key] = len(shared), *append(admit.row, start, cached)
                prefix_of[int(run)] = shared[key][0]
        ranges = np.array(list(shared.values()), int).reshape(-1, 3)[:, 1:]
        listed, out = np.concatenate(slots), arrays.empty("routes", size, shape.words)
        return StepRoutes(arrays.copy("slots", listed), out, shape.nbytes, own, ranges, prefix_of)


def _cut(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
    """Copy these ranges of an array's bytes."""
    whole = data.reshape(-1).view(np.uint8).data
    return [whole[a:b].tobytes() for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
