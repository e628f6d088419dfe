"""The attention metadata: a step's work, divided evenly on the host for kernels on fixed grids.

    tiles    a run of several tokens is cut into tiles of queries
    parts    a run of one token has its context cut into parts, so that few rows fill the card
    groups   cascade attention: rows with a common prefix attend to it together, reading it once

Each part's softmax result is a partial. A decoding run's partials are consecutive: its group's,
then its own. Lengths here are upper bounds, which the kernels clamp to the row state. `columns.py`
names the tables' columns.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sluice.kernels.mixers.attention import Heads
from sluice.kernels.ops import Shape
from sluice.kernels.state.rows import Bounds, Rows, Step, expand
from sluice.kernels.triton_ops.attention.columns import (
    COUNT_GROUPS,
    COUNT_TILES,
    COUNT_WIDTH,
    GROUP_END,
    GROUP_FIRST_MEMBER,
    GROUP_MEMBERS,
    GROUP_PARTIAL,
    GROUP_ROW,
    GROUP_START,
    GROUP_WIDTH,
    MEMBER_FIRST_PARTIAL,
    MEMBER_TOKEN,
    MEMBER_WIDTH,
    PART_END,
    PART_FIRST_PARTIAL,
    PART_NUM_PARTIALS,
    PART_OWN_PARTS,
    PART_PARTIAL,
    PART_ROW,
    PART_START,
    PART_TOKEN,
    PART_WIDTH,
    TILE_FIRST_TOKEN,
    TILE_OFFSET,
    TILE_ROW,
    TILE_TOKENS,
    TILE_WIDTH,
    stack_columns,
)
from sluice.kernels.triton_ops.attention.tuning import AttentionTuning
from sluice.kernels.triton_ops.step.metadata_reuse import room_for
from sluice.shared.protocol.messages import MAX_STEPS_AHEAD

MAX_GROUP_PARTS = 8
SMALLEST_GROUP = 3


@dataclass
class CascadeGroup:
    """Decoding runs that share a prefix, and attend to it together."""

    members: list[int]  # indices among the decoding runs
    prefix: int  # in tokens


class Decodes(NamedTuple):
    """A step's runs of one token: each one's row, token index and context length."""

    row: np.ndarray
    token: np.ndarray
    context: np.ndarray


class AttentionMetadata:
    """Divides a step's attention into tiles, parts and cascade groups, and writes their tables."""

    def __init__(self, bounds: Bounds, heads: Heads, tuning: AttentionTuning) -> None:
        self.bounds = bounds
        self.tuning = tuning
        self.tile_tokens = tuning.prefill.queries // heads.group
        self.group_size = tuning.cascade.queries // heads.group
        self._parts_at_once = max(tuning.decode_programs // heads.kv, 1)
        self._spare_parts = int(self._parts_at_once * tuning.surplus)
        self._spare_groups = max(tuning.cascade_programs // heads.kv, 1)
        self._kv_heads = heads.kv
        self._groups: list[CascadeGroup] = []
        self._grouped: tuple[int, bytes] | None = None  # the rows that `_groups` was found for

    # Grid sizes. A piece is made only by starting a run or by splitting one, which bounds them.

    def num_tiles(self, tokens: int) -> int:
        """Size the prefill grid. If there are many short runs, a program takes several tiles."""
        return tokens // self.tile_tokens + 8

    def num_parts(self, tokens: int) -> int:
        return min(tokens, self.bounds.runs) + self._spare_parts

    @property
    def num_groups(self) -> int:
        """The size of the cascade grid. A program may take several groups' parts."""
        return self._spare_groups

    @property
    def max_partials(self) -> int:
        return self.num_parts(self.bounds.runs) + self.bounds.runs * MAX_GROUP_PARTS

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        runs = self.bounds.runs
        return {
            "counts": (1, COUNT_WIDTH.value),
            "tiles": (self.bounds.tokens // self.tile_tokens + runs, TILE_WIDTH.value),
            "parts": (self.num_parts(runs), PART_WIDTH.value),
            "groups": (runs * MAX_GROUP_PARTS, GROUP_WIDTH.value),
            "members": (runs, MEMBER_WIDTH.value),
            "arrivals": (self.max_partials, self._kv_heads),
        }

    def write(self, rows: Rows, step: Step, tokens: int) -> Shape:
        """Queue the tables for a step that is padded to this many tokens."""
        decoding = step.counts == 1
        row, token, context = step.rows[decoding], step.starts[decoding], step.contexts[decoding]
        groups = self._find_groups(rows, row, context)
        decodes = Decodes(row, token, context + room_for(step))
        parts, first_partial, group_entries = self._divide(decodes, groups)
        padded = np.zeros((self.num_parts(tokens), PART_WIDTH.value), np.int32)
        padded[:, PART_ROW.value] = self.bounds.dummy_row
        padded[: len(parts)] = parts
        rows.tables.write("parts", padded)
        if groups:
            members = np.concatenate([group.members for group in groups])
            columns = {MEMBER_TOKEN: token[members], MEMBER_FIRST_PARTIAL: first_partial[members]}
            rows.tables.write("members", stack_columns(columns))
            rows.tables.write("groups", group_entries)
        tiles = np.empty(0) if decoding.all() else self._tiles(step)
        rows.tables.write("tiles", tiles)
        rows.tables.write("counts", [len(tiles)], column=COUNT_TILES.value)
        rows.tables.write("counts", [len(group_entries)], column=COUNT_GROUPS.value)
        return Shape(tokens, "mixed" if len(tiles) else "cascade" if groups else "decode")

    def _divide(
        self, decodes: Decodes, groups: list[CascadeGroup]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cut decodes into parts: the table `parts`, each run's first partial, and `groups`."""
        (row, token, context), group_parts = decodes, self._parts_of_group(len(groups))
        start = np.zeros_like(context)
        for group in groups:
            start[group.members] = group.prefix
        parts, first_partial = self._parts(row, token, start, context, group_parts)
        return parts, first_partial, self._group_parts(groups, row, group_parts)

    def _parts_of_group(self, groups: int) -> int:
        return min(max(self._spare_groups // max(groups, 1), 1), MAX_GROUP_PARTS)

    def _tiles(self, step: Step) -> np.ndarray:
        run, index = expand(np.where(step.counts > 1, divide_up(step.counts, self.tile_tokens), 0))
        offset = index * self.tile_tokens
        left = step.counts[run] - offset
        tiles = {
            TILE_ROW: step.rows[run],
            TILE_FIRST_TOKEN: step.starts[run] + offset,
            TILE_OFFSET: offset,
            TILE_TOKENS: np.minimum(left, self.tile_tokens),
        }
        return stack_columns(tiles)[np.argsort(left - step.contexts[run])]  # the longest first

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
        num_partials = own + group_parts * (start > 0)
        first_partial = np.cumsum(num_partials) - num_partials
        run, index = expand(own)
        begin = start[run] + index * size[run]
        finish = np.minimum(begin + size[run], end[run])
        partial = (first_partial + num_partials - own)[run] + index
        parts = {
            PART_ROW: row[run],
            PART_TOKEN: token[run],
            PART_START: begin,
            PART_END: finish,
            PART_PARTIAL: partial,
            PART_FIRST_PARTIAL: first_partial[run],
            PART_NUM_PARTIALS: num_partials[run],
            PART_OWN_PARTS: own[run],
        }
        return stack_columns(parts)[np.argsort(begin - finish, kind="stable")], first_partial

    def _group_parts(self, groups: list[CascadeGroup], row: np.ndarray, parts: int) -> np.ndarray:
        if not groups:
            return np.empty(0)
        first, members, prefix = summarize(groups)
        group, part = np.divmod(np.arange(len(groups) * parts), parts)
        size = _part_size(prefix, parts, self.tuning.cascade.keys)[group]
        columns = {
            GROUP_ROW: row[first][group],
            GROUP_FIRST_MEMBER: (np.cumsum(members) - members)[group],
            GROUP_MEMBERS: members[group],
            GROUP_START: np.minimum(part * size, prefix[group]),
            GROUP_END: np.minimum((part + 1) * size, prefix[group]),
            GROUP_PARTIAL: part,
        }
        return stack_columns(columns)

    def _find_groups(self, rows: Rows, row: np.ndarray, context: np.ndarray) -> list[CascadeGroup]:
        """Find the cascade groups. Shared blocks never change, so only new rows need a search."""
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


def summarize(groups: list[CascadeGroup]) -> np.ndarray:
    """List the groups' first members, numbers of members and prefix lengths, as [3, groups]."""
    return np.array([(g.members[0], len(g.members), g.prefix) for g in groups]).T


def divide_up(dividend: Any, divisor: Any) -> Any:
    return -(-dividend // divisor)


def _part_size(length: Any, parts: Any, multiple: int) -> Any:
    return divide_up(length, parts * multiple) * multiple
