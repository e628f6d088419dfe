"""The columns of the attention metadata's tables, for the host that writes them and the kernels.

`metadata.py` says what tiles, parts, groups and partials are.
"""

from typing import Any

import numpy as np
import triton.language as tl

# `counts`: how many entries of `tiles`, `groups` and `parts` the step uses.
COUNT_TILES, COUNT_GROUPS, COUNT_PARTS, COUNT_WIDTH = map(tl.constexpr, range(4))

# `tiles`: some of the queries of a run of several tokens.
TILE_ROW = tl.constexpr(0)
TILE_FIRST_TOKEN = tl.constexpr(1)  # among the step's tokens
TILE_OFFSET = tl.constexpr(2)  # of that token within its run
TILE_TOKENS = tl.constexpr(3)
TILE_WIDTH = tl.constexpr(4)

# `parts`: a range of a decoding run's context.
PART_ROW = tl.constexpr(0)
PART_TOKEN = tl.constexpr(1)  # among the step's tokens
PART_START = tl.constexpr(2)
PART_END = tl.constexpr(3)
PART_LEAD_END = tl.constexpr(4)  # where its run's leading part ends
PART_LEAD_PARTIAL = tl.constexpr(5)  # where that part's result goes
PART_GROUP_PARTIALS = tl.constexpr(6)  # how many partials before that are the cascade group's
PART_OWN_PARTS = tl.constexpr(7)  # how many entries of `parts` its run has
PART_WIDTH = tl.constexpr(8)

# `groups`: a range of a cascade group's common prefix.
GROUP_ROW = tl.constexpr(0)  # the member whose block table is read
GROUP_FIRST_MEMBER = tl.constexpr(1)  # in `members`
GROUP_MEMBERS = tl.constexpr(2)
GROUP_START = tl.constexpr(3)
GROUP_END = tl.constexpr(4)
GROUP_LEAD_END = tl.constexpr(5)  # where the segments end that its group's leading part folds
GROUP_WIDTH = tl.constexpr(6)

# `members`: a decoding run in a cascade group.
MEMBER_TOKEN, MEMBER_FIRST_PARTIAL, MEMBER_WIDTH = map(tl.constexpr, range(3))


def stack_columns(columns: dict[tl.constexpr, Any]) -> np.ndarray:
    """Build a table [entries, width] from the values of each of its columns."""
    in_order = sorted(columns.items(), key=lambda item: item[0].value)
    return np.array([values for _, values in in_order]).T
