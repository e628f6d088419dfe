"""The attention metadata: a step's work, divided evenly on the host for kernels on fixed grids.

    tiles    a run of several tokens is cut into tiles of queries
    parts    a run of one token has its context cut into parts, so that few rows fill the card
    groups   cascade attention: rows with a common prefix attend to it together, reading it once

Parts are cut between the segments of `softmax.py`. Results fold from the left, so only the part
that leads a stretch can fold its segments as it goes. The parts that trail it leave each segment as
a partial, and the last part to arrive folds those.

    context  | a group's lead    | trailing  | the row's own lead    | trailing  | trailing |
    partials | 0                 | 1   | 2 :   3                     | 4   | 5   | 6   | 7  |

The row's own lead starts from its group's partials, the last of which may be a segment only begun.
If nothing trails it, it writes the output. Lengths here are upper bounds, which the kernels clamp
to the row state. `columns.py` names the tables' columns.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sluice.kernels.mixers.attention import Heads
from sluice.kernels.state.rows import Bounds, Rows, Step, expand
from sluice.kernels.triton_ops.attention.columns import (
    COUNT_GROUPS,
    COUNT_PARTS,
    COUNT_TILES,
    COUNT_WIDTH,
    GROUP_END,
    GROUP_FIRST_MEMBER,
    GROUP_LEAD_END,
    GROUP_MEMBERS,
    GROUP_ROW,
    GROUP_START,
    GROUP_WIDTH,
    MEMBER_FIRST_PARTIAL,
    MEMBER_TOKEN,
    MEMBER_WIDTH,
    PART_END,
    PART_GROUP_PARTIALS,
    PART_LEAD_END,
    PART_LEAD_PARTIAL,
    PART_OWN_PARTS,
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
from sluice.kernels.triton_ops.attention.tuning import AttentionTile, AttentionTuning
from sluice.kernels.triton_ops.step.metadata_reuse import ROOM, room_for
from sluice.shared.protocol.messages import MAX_STEPS_AHEAD

MOST_TRAILING = 2048  # partials in a step for groups' trailing segments, and as many for rows'
STRETCHES = np.linspace(1, 1.5, 9)  # by which parts may grow, so that all run at once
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


class Cut(NamedTuple):
    """Stretches of segments, cut into parts."""

    stretch: np.ndarray  # of each part, as are the next two
    begin: np.ndarray  # in segments, from its stretch's first
    end: np.ndarray
    lead: np.ndarray  # of each stretch: how many segments its first part has


class AttentionMetadata:
    """Divides a step's attention into tiles, parts and cascade groups, and makes their tables."""

    def __init__(self, bounds: Bounds, heads: Heads, tuning: AttentionTuning) -> None:
        self.bounds = bounds
        self.heads = heads
        self.tuning = tuning
        self.tile_tokens = tuning.prefill.queries // heads.group
        self.group_size = tuning.cascade.queries // heads.group
        self.cascades = not heads.window and self.group_size >= SMALLEST_GROUP
        segments = divide_up(heads.window or bounds.context, tuning.segment) + 1
        self._most_trailing = min(bounds.runs * segments, MOST_TRAILING)
        self._groups: list[CascadeGroup] = []
        self._grouped: tuple[int, bytes] | None = None  # the rows that `_groups` was found for

    def decode_tile(self, tokens: int) -> AttentionTile:
        lone = self.tuning.lone_decode
        return lone if 2 * tokens * self.heads.kv <= lone.programs else self.tuning.decode

    # Grid sizes. A piece is made only by starting a run or by splitting one, which bounds them.

    def num_tiles(self, tokens: int) -> int:
        """Size the prefill grid. If there are many short runs, a program takes several tiles."""
        return tokens // self.tile_tokens + 8

    def num_parts(self, tokens: int) -> int:
        """Size the decode grid. On Hopper a program takes several parts."""
        tile = self.decode_tile(tokens)
        return self._at_once(tile) + (0 if tile.hopper else min(tokens, self.bounds.runs))

    @property
    def num_groups(self) -> int:
        """The size of the cascade grid. A program may take several groups' parts."""
        return self._at_once(self.tuning.cascade)

    @property
    def max_partials(self) -> int:
        runs = self.bounds.runs
        return runs + self._most_trailing + self.cascades * (2 * runs + self._most_trailing)

    def table_shapes(self) -> dict[str, tuple[int, int]]:
        runs, tiles = self.bounds.runs, (self.tuning.decode, self.tuning.lone_decode)
        return {
            "counts": (1, COUNT_WIDTH.value),
            "tiles": (self.bounds.tokens // self.tile_tokens + runs, TILE_WIDTH.value),
            "parts": (runs + max(map(self._at_once, tiles)), PART_WIDTH.value),
            "groups": (runs + self.num_groups, GROUP_WIDTH.value),
            "members": (runs, MEMBER_WIDTH.value),
            "arrivals": (self.max_partials, self.heads.kv),
        }

    def plan(self, rows: Rows, step: Step, tokens: int) -> dict[str, np.ndarray]:
        """Make the tables of a step that is padded to this many tokens."""
        decoding = step.counts == 1
        row, token, context = step.rows[decoding], step.starts[decoding], step.contexts[decoding]
        groups = self._find_groups(rows, row, context) if self.cascades else []
        tables = self.divide(Decodes(row, token, context + room_for(step)), groups, tokens)
        if not decoding.all():
            tables["tiles"] = self._tiles(step)
        counts = {COUNT_TILES: "tiles", COUNT_GROUPS: "groups", COUNT_PARTS: "parts"}
        tables["counts"] = stack_columns({k: len(tables.get(v, ())) for k, v in counts.items()})
        return tables

    def divide(
        self, decodes: Decodes, groups: list[CascadeGroup], tokens: int
    ) -> dict[str, np.ndarray]:
        """Make the table `parts`, and if there are groups, `groups` and `members`."""
        (row, token, context), size, tables = decodes, self.tuning.segment, {}
        start, group_partials = np.zeros_like(context), np.zeros_like(context)
        if self.heads.window:  # only an estimate: the leading part finds its own start
            start = np.maximum(context - self.heads.window - ROOM, 0)
        if groups:
            tables["groups"] = self._divide_groups(groups, row, start, group_partials)

        first = start // size
        segments = divide_up(context, size) - first
        parts = divide_up(segments, self._longest(segments, self.decode_tile(tokens)))
        parts[context - start <= size + self.tuning.keys] = 1  # to fold would take longer
        run, begin, end, lead = self._cut(segments, parts, 1)
        num_partials = group_partials + 1 + segments - lead
        first_partial = np.cumsum(num_partials) - num_partials
        begin = np.maximum((first[run] + begin) * size, start[run])
        end = np.minimum((first[run] + end) * size, context[run])
        columns = {
            PART_ROW: row[run],
            PART_TOKEN: token[run],
            PART_START: begin,
            PART_END: end,
            PART_LEAD_END: (first + lead)[run] * size,
            PART_LEAD_PARTIAL: (first_partial + group_partials)[run],
            PART_GROUP_PARTIALS: group_partials[run],
            PART_OWN_PARTS: np.bincount(run)[run],
        }
        tables["parts"] = stack_columns(columns)[np.argsort(begin - end, kind="stable")]
        if groups:
            members = np.concatenate([group.members for group in groups])
            columns = {MEMBER_TOKEN: token[members], MEMBER_FIRST_PARTIAL: first_partial[members]}
            tables["members"] = stack_columns(columns)
        return tables

    def _at_once(self, tile: AttentionTile) -> int:
        return max(tile.programs // self.heads.kv, 1)

    def _longest(self, segments: np.ndarray, tile: AttentionTile) -> int:
        """Choose the most segments of a part: an even share, or a little more to spare a wave."""
        at_once = self._at_once(tile)
        sizes = np.ceil(STRETCHES * max(segments.sum() / at_once, 1)).astype(np.int64)
        return int(sizes[(divide_up(segments, sizes[:, None]).sum(1) <= at_once).argmax()])

    def _divide_groups(
        self,
        groups: list[CascadeGroup],
        row: np.ndarray,
        start: np.ndarray,
        group_partials: np.ndarray,
    ) -> np.ndarray:
        """Build the table `groups`, and fill in each member's `start` and `group_partials`."""
        size = self.tuning.segment
        first, members, prefix = np.array(
            [(group.members[0], len(group.members), group.prefix) for group in groups]
        ).T
        segments = divide_up(prefix, size)
        parts = divide_up(segments, self._longest(segments, self.tuning.cascade))
        group, begin, end, lead = self._cut(segments, parts, members)
        lead = np.minimum(lead, prefix // size)  # a segment that is only begun cannot be folded
        everyone = np.concatenate([group.members for group in groups])
        start[everyone] = np.repeat(prefix, members)
        group_partials[everyone] = np.repeat(1 + segments - lead, members)
        columns = {
            GROUP_ROW: row[first][group],
            GROUP_FIRST_MEMBER: (np.cumsum(members) - members)[group],
            GROUP_MEMBERS: members[group],
            GROUP_START: begin * size,
            GROUP_END: np.minimum(end * size, prefix[group]),
            GROUP_LEAD_END: lead[group] * size,
        }
        return stack_columns(columns)[np.argsort(begin - end, kind="stable")]

    def _cut(self, segments: np.ndarray, parts: np.ndarray, members: np.ndarray | int) -> Cut:
        """Cut stretches into at most so many parts each. With too few partials, more lead."""
        each = divide_up(segments, parts)
        trailing = segments - each
        if (needed := int((trailing * members).sum())) > self._most_trailing:
            trailing = trailing.astype(np.int64) * self._most_trailing // needed
        lead = segments - trailing
        owner, index = expand(1 + divide_up(trailing, each))
        end = lead[owner] + index * each[owner]
        begin = np.where(index > 0, end - each[owner], 0)
        return Cut(owner, begin, np.minimum(end, segments[owner]), lead)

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
        keys = self.tuning.keys
        common = (same.argmin(axis=1) * self.bounds.block_size // keys * keys).tolist()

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
