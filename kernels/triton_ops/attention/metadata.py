"""Dividing a step's attention into even pieces, on the host. The kernels run on fixed grids.

    tiles    a run of several tokens is cut into tiles of queries
    parts    a run of one token has its context cut into parts, so that few rows fill the card
    groups   rows with a prefix in common attend to it together, so it is read once

A decoding row owns consecutive slots for partial results: its group's parts, then its own. Lengths
here are upper bounds, which the kernels clamp to the row state.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sluice.kernels.layers import Heads
from sluice.kernels.ops import Shape
from sluice.kernels.state.rows import Bounds, Rows, Step, expand
from sluice.kernels.triton_ops.attention.metadata_reuse import room_for
from sluice.kernels.triton_ops.tuning import AttentionTuning
from sluice.shared.protocol.messages import MAX_STEPS_AHEAD

MAX_GROUP_PARTS = 8
SMALLEST_GROUP = 3

# The lines of each table. The kernels read them in this order.
TILE = ["row", "first token", "offset in the run", "tokens"]
PART = ["row", "token", "start", "end", "slot", "first slot", "slots", "own parts"]
GROUP = ["row", "first member", "members", "start", "end", "part"]
MEMBER = ["token", "first slot"]


@dataclass
class CascadeGroup:
    members: list[int]  # indices among the decoding runs
    prefix: int  # in tokens


class Decodes(NamedTuple):
    """The runs of one token."""

    row: np.ndarray
    token: np.ndarray
    context: np.ndarray


class AttentionWork:
    def __init__(self, bounds: Bounds, heads: Heads, tuning: AttentionTuning) -> None:
        self.bounds = bounds
        self.tuning = tuning
        self.tile_tokens = tuning.prefill.queries // heads.group
        self.group_size = tuning.shared.queries // heads.group
        self._parts_at_once = max(tuning.decode_programs // heads.kv, 1)
        self._spare_parts = int(self._parts_at_once * tuning.surplus)
        self._spare_groups = max(tuning.shared_programs // heads.kv, 1)
        self._kv_heads = heads.kv
        self._groups: list[CascadeGroup] = []
        self._grouped: tuple[int, bytes] | None = None  # the rows that `_groups` was found for

    # Grid sizes. A piece is made only by starting a run or by splitting one, which bounds them.

    def num_tiles(self, tokens: int) -> int:
        """Programs, not tiles: if there are many short runs, a program takes several tiles."""
        return tokens // self.tile_tokens + 8

    def num_parts(self, tokens: int) -> int:
        return min(tokens, self.bounds.runs) + self._spare_parts

    @property
    def num_groups(self) -> int:
        """Programs again."""
        return self._spare_groups

    @property
    def num_slots(self) -> int:
        return self.num_parts(self.bounds.runs) + self.bounds.runs * MAX_GROUP_PARTS

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        runs = self.bounds.runs
        return {
            "counts": (2, 1),  # of tiles, and of groups' parts
            "tiles": (self.bounds.tokens // self.tile_tokens + runs, len(TILE)),
            "parts": (self.num_parts(runs), len(PART)),
            "groups": (runs * MAX_GROUP_PARTS, len(GROUP)),
            "members": (runs, len(MEMBER)),
            "arrivals": (self.num_slots, self._kv_heads),
        }

    def write(self, rows: Rows, step: Step, tokens: int) -> Shape:
        """Queue the tables for a step that is padded to this many tokens."""
        decoding = step.counts == 1
        row, token, context = step.rows[decoding], step.starts[decoding], step.contexts[decoding]
        groups = self._find_groups(rows, row, context)
        decodes = Decodes(row, token, context + room_for(step))
        parts, first_slot, group_lines = self._divide(decodes, groups)
        padded = np.zeros((self.num_parts(tokens), len(PART)), np.int32)
        padded[:, 0] = self.bounds.dummy_row
        padded[: len(parts)] = parts
        rows.tables.write("parts", padded)
        if groups:
            members = np.concatenate([group.members for group in groups])
            rows.tables.write("members", np.stack([token[members], first_slot[members]], axis=1))
            rows.tables.write("groups", group_lines)
        tiles = np.empty(0) if decoding.all() else self._tiles(step)
        rows.tables.write("tiles", tiles)
        rows.tables.write("counts", [len(tiles), len(group_lines)])
        return Shape(tokens, "mixed" if len(tiles) else "shared" if groups else "decode")

    def _divide(
        self, decodes: Decodes, groups: list[CascadeGroup]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lines of the table `parts`, each run's first slot, and the lines of `groups`."""
        (row, token, context), group_parts = decodes, self._parts_of_group(len(groups))
        shared = np.zeros_like(context)
        for group in groups:
            shared[group.members] = group.prefix
        parts, first_slot = self._parts(row, token, shared, context, group_parts)
        return parts, first_slot, np.array(self._group_parts(groups, row, group_parts))

    def _parts_of_group(self, groups: int) -> int:
        return min(max(self._spare_groups // max(groups, 1), 1), MAX_GROUP_PARTS)

    def _tiles(self, step: Step) -> np.ndarray:
        run, index = expand(np.where(step.counts > 1, divide_up(step.counts, self.tile_tokens), 0))
        offset = index * self.tile_tokens
        left = step.counts[run] - offset
        tiles = [
            step.rows[run],
            step.starts[run] + offset,
            offset,
            np.minimum(left, self.tile_tokens),
        ]
        return np.stack(tiles, axis=1)[np.argsort(left - step.contexts[run])]  # the longest first

    def _parts(
        self,
        row: np.ndarray,
        token: np.ndarray,
        start: np.ndarray,
        end: np.ndarray,
        group_parts: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        length = end - start
        cuts = self._spare_parts if len(row) < self._parts_at_once else self._parts_at_once
        longest = max(divide_up(int(length.sum()), cuts), self.tuning.shortest_part)
        wanted = np.minimum(divide_up(length, longest), self.tuning.most_parts)
        size = _part_size(length, wanted, self.tuning.decode.keys)
        own = divide_up(length, size)
        slots = own + group_parts * (start > 0)
        first_slot = np.cumsum(slots) - slots
        run, index = expand(own)
        begin = start[run] + index * size[run]
        finish = np.minimum(begin + size[run], end[run])
        slot = (first_slot + slots - own)[run] + index
        parts = [row[run], token[run], begin, finish, slot, first_slot[run], slots[run], own[run]]
        return np.stack(parts, axis=1)[np.argsort(begin - finish, kind="stable")], first_slot

    def _group_parts(
        self, groups: list[CascadeGroup], row: np.ndarray, parts: int
    ) -> list[list[int]]:
        lines, first = [], 0
        for group in groups:
            size = _part_size(group.prefix, parts, self.tuning.shared.keys)
            for part in range(parts):
                start, end = min(part * size, group.prefix), min((part + 1) * size, group.prefix)
                lines.append([row[group.members[0]], first, len(group.members), start, end, part])
            first += len(group.members)
        return lines

    def _find_groups(self, rows: Rows, row: np.ndarray, context: np.ndarray) -> list[CascadeGroup]:
        """Shared blocks are full and never change, so the groups stand until the rows change."""
        if self._grouped != (key := (rows.admissions, row.tobytes())):
            self._grouped, self._groups = key, []
            if len(np.unique(rows.blocks[row, 0])) <= len(row) - SMALLEST_GROUP + 1:
                # A row shares all its blocks with its drafts, and those in flight may be wrong.
                unsure = 1 + MAX_STEPS_AHEAD * self.bounds.speculation.tokens
                full = np.maximum(context - unsure, 0) // self.bounds.block_size
                self._groups = self._group_by_prefix(rows.blocks[row, : full.max() + 1], full)
        return self._groups

    def _group_by_prefix(self, blocks: np.ndarray, full: np.ndarray) -> list[CascadeGroup]:
        # In sorted order, the prefix of a stretch of rows is the shortest between its neighbours.
        order = sorted(range(len(blocks)), key=lambda run: blocks[run, : full[run]].tobytes())
        same = blocks[order[:-1]] == blocks[order[1:]]
        same &= np.arange(blocks.shape[1]) < np.minimum(full[order[:-1]], full[order[1:]])[:, None]
        common = (same.argmin(axis=1) * self.bounds.block_size).tolist()

        groups = [CascadeGroup([order[0]], self.bounds.context)]
        for run, prefix in zip(order[1:], common, strict=True):
            last = groups[-1]
            size, shorter = len(last.members), min(last.prefix, prefix)
            if size < self.group_size and size * shorter > (size - 1) * last.prefix:
                last.members.append(run)
                last.prefix = shorter
            else:
                groups.append(CascadeGroup([run], self.bounds.context))
        return [
            group
            for group in groups
            if len(group.members) >= SMALLEST_GROUP
            and (len(group.members) - 1) * group.prefix >= self.tuning.least_saving
        ]


def divide_up(dividend: Any, divisor: Any) -> Any:
    return -(-dividend // divisor)


def _part_size(length: Any, parts: Any, multiple: int) -> Any:
    return divide_up(length, parts * multiple) * multiple
