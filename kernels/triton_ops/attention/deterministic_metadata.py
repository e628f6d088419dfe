"""Dividing a step's attention under --deterministic, where parts are of whole segments.

Results fold from the left, so only the part that leads a stretch can fold its segments as it goes.
The parts that trail it leave each segment in a slot, and the last part to arrive folds those.

    context  | a group's lead    | trailing  | the row's own lead    | trailing  | trailing |
    slots    | 0                 | 1   | 2   | 3                     | 4   | 5   | 6   | 7  |

The row's own lead starts from its group's slots. If nothing trails it, it writes the output.
"""

from dataclasses import replace

import numpy as np

from sluice.kernels.state.rows import expand
from sluice.kernels.triton_ops.attention.metadata import (
    AttentionWork,
    CascadeGroup,
    Decodes,
    divide_up,
)

MOST_TRAILING = 4096  # slots in a step for groups' trailing segments, and as many for rows'

# The lines of the tables `parts` and `groups`. The kernels read them in this order.
PART = ["row", "token", "start", "end", "lead's end", "lead's slot", "group's slots", "own parts"]
GROUP = ["row", "first member", "members", "start", "end", "slot among each member's"]


class SegmentWork(AttentionWork):
    @property
    def num_slots(self) -> int:
        return 2 * (self.bounds.runs + self._most_trailing)

    @property
    def _most_trailing(self) -> int:
        return min(self.bounds.runs * (self.bounds.context // self.tuning.segment), MOST_TRAILING)

    def _group_by_prefix(self, blocks: np.ndarray, full: np.ndarray) -> list[CascadeGroup]:
        size, groups = self.tuning.segment, super()._group_by_prefix(blocks, full)
        return [replace(g, prefix=g.prefix // size * size) for g in groups if g.prefix >= size]

    def _divide(
        self, decodes: Decodes, groups: list[CascadeGroup]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (row, token, context), size = decodes, self.tuning.segment
        start, group_slots = np.zeros_like(context), np.zeros_like(context)
        group_lines = (
            self._divide_groups(groups, row, start, group_slots) if groups else np.empty(0)
        )

        length = context - start
        cuts = self._spare_parts if len(row) < self._parts_at_once else self._parts_at_once
        wanted = divide_up(length, max(divide_up(int(length.sum()), cuts), 1))
        run, begin, end, lead, trailing = self._cut(divide_up(length, size), wanted, 1)
        slots = group_slots + 1 + trailing
        first_slot = np.cumsum(slots) - slots
        begin, end = start[run] + begin * size, np.minimum(start[run] + end * size, context[run])
        by_run = start + lead * size, first_slot + group_slots, group_slots, np.bincount(run)
        parts = np.stack([row[run], token[run], begin, end, *(x[run] for x in by_run)], axis=1)
        return parts[np.argsort(begin - end, kind="stable")], first_slot, group_lines

    def _divide_groups(
        self,
        groups: list[CascadeGroup],
        row: np.ndarray,
        start: np.ndarray,
        group_slots: np.ndarray,
    ) -> np.ndarray:
        """Also fills in, for each member, where its own stretch starts and its group's slots."""
        size, lines = (
            self.tuning.segment,
            [(g.members[0], len(g.members), g.prefix) for g in groups],
        )
        first, members, prefix = np.array(lines).T
        wanted = self._parts_of_group(len(groups))
        group, begin, end, lead, trailing = self._cut(prefix // size, wanted, members)
        everyone = np.concatenate([group.members for group in groups])
        start[everyone] = np.repeat(prefix, members)
        group_slots[everyone] = np.repeat(1 + trailing, members)
        by_group = row[first], np.cumsum(members) - members, members
        slot = np.where(begin > 0, 1 + begin - lead[group], 0)
        return np.stack([*(x[group] for x in by_group), begin * size, end * size, slot], axis=1)

    def _cut(
        self, segments: np.ndarray, parts: np.ndarray | int, members: np.ndarray | int
    ) -> tuple[np.ndarray, ...]:
        """Cut stretches into at most so many parts each. With too few slots, more segments lead.

        Gives each part's stretch, first segment and end, then each stretch's count of segments that
        lead and of those that trail.
        """
        each = divide_up(segments, parts)
        trailing = segments - each
        if (needed := int((trailing * members).sum())) > self._most_trailing:
            trailing = trailing.astype(np.int64) * self._most_trailing // needed
        lead = segments - trailing
        owner, index = expand(1 + divide_up(trailing, each))
        end = lead[owner] + index * each[owner]
        begin = np.where(index > 0, end - each[owner], 0)
        return owner, begin, np.minimum(end, segments[owner]), lead, trailing
