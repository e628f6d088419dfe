"""The attention metadata under --deterministic, where each part is made of whole segments.

Results fold from the left, so only the part that leads a stretch can fold its segments as it goes.
The parts that trail it leave each segment as a partial, and the last part to arrive folds those.

    context  | a group's lead    | trailing  | the row's own lead    | trailing  | trailing |
    partials | 0                 | 1   | 2   | 3                     | 4   | 5   | 6   | 7  |

The row's own lead starts from its group's partials. If nothing trails it, it writes the output.
"""

from dataclasses import replace

import numpy as np

from sluice.kernels.state.rows import expand
from sluice.kernels.triton_ops.attention.columns import (
    GROUP_END,
    GROUP_FIRST_MEMBER,
    GROUP_MEMBERS,
    GROUP_PARTIAL,
    GROUP_ROW,
    GROUP_START,
    PART_END,
    PART_GROUP_PARTIALS,
    PART_LEAD_END,
    PART_LEAD_PARTIAL,
    PART_OWN_PARTS,
    PART_ROW,
    PART_START,
    PART_TOKEN,
    stack_columns,
)
from sluice.kernels.triton_ops.attention.metadata import (
    AttentionMetadata,
    CascadeGroup,
    Decodes,
    divide_up,
    summarize,
)

MOST_TRAILING = 4096  # partials in a step for groups' trailing segments, and as many for rows'


class DeterministicMetadata(AttentionMetadata):
    """Divides each step's attention at fixed segments, so that no bit depends on the division."""

    @property
    def max_partials(self) -> int:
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
        start, group_partials = np.zeros_like(context), np.zeros_like(context)
        group_entries = (
            self._divide_groups(groups, row, start, group_partials) if groups else np.empty(0)
        )

        length = context - start
        cuts = self._spare_parts if len(row) < self._parts_at_once else self._parts_at_once
        wanted = divide_up(length, max(divide_up(int(length.sum()), cuts), 1))
        run, begin, end, lead, trailing = self._cut(divide_up(length, size), wanted, 1)
        num_partials = group_partials + 1 + trailing
        first_partial = np.cumsum(num_partials) - num_partials
        begin, end = start[run] + begin * size, np.minimum(start[run] + end * size, context[run])
        parts = stack_columns(
            {
                PART_ROW: row[run],
                PART_TOKEN: token[run],
                PART_START: begin,
                PART_END: end,
                PART_LEAD_END: (start + lead * size)[run],
                PART_LEAD_PARTIAL: (first_partial + group_partials)[run],
                PART_GROUP_PARTIALS: group_partials[run],
                PART_OWN_PARTS: np.bincount(run)[run],
            }
        )
        return parts[np.argsort(begin - end, kind="stable")], first_partial, group_entries

    def _divide_groups(
        self,
        groups: list[CascadeGroup],
        row: np.ndarray,
        start: np.ndarray,
        group_partials: np.ndarray,
    ) -> np.ndarray:
        """Build the table `groups`, and fill in each member's `start` and `group_partials`."""
        size, (first, members, prefix) = self.tuning.segment, summarize(groups)
        wanted = self._parts_of_group(len(groups))
        group, begin, end, lead, trailing = self._cut(prefix // size, wanted, members)
        everyone = np.concatenate([group.members for group in groups])
        start[everyone] = np.repeat(prefix, members)
        group_partials[everyone] = np.repeat(1 + trailing, members)
        columns = {
            GROUP_ROW: row[first][group],
            GROUP_FIRST_MEMBER: (np.cumsum(members) - members)[group],
            GROUP_MEMBERS: members[group],
            GROUP_START: begin * size,
            GROUP_END: end * size,
            GROUP_PARTIAL: np.where(begin > 0, 1 + begin - lead[group], 0),
        }
        return stack_columns(columns)

    def _cut(
        self, segments: np.ndarray, parts: np.ndarray | int, members: np.ndarray | int
    ) -> tuple[np.ndarray, ...]:
        """Cut stretches into at most so many parts each. With too few partials, more lead.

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
