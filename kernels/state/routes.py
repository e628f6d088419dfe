"""Where routed experts are kept, with --enable-return-routed-experts.

    choices  [layers, most tokens, chosen]: a table, which each layer's router fills during a step
    region   [block_size, words] in int32, last in each block of group 0: each token's, as
             `shared/replay.py` packs them. So they go wherever their KV goes.

A slot is block * block size + offset.
"""

from sluice.kernels.runtime.base import NUMPY_TYPES, Pointer
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.kernels.state.rows import Rows
from sluice.shared.replay import RouteShape

REGION = "routed_experts"


def declare_routes(layout: CacheLayout, routes: RouteShape) -> None:
    """Add the region. It takes whole heads of KV, so that blocks stay aligned as they were."""
    width = max(region.width for region in layout.regions.values())
    head_bytes = width * NUMPY_TYPES[layout.dtype].itemsize
    assert head_bytes % 4 == 0 and layout.block_bytes % 4 == 0
    layout.declare(REGION, -(-4 * routes.words // head_bytes), width)


def choices_of(rows: Rows, layer: int) -> Pointer | None:
    """Point to where a layer's router writes its choices, if they are kept."""
    if rows.bounds.routes is None:
        return None
    table = rows.tables["choices"]
    return Pointer(table.pointer.address + 4 * layer * table.shape[1], "int32")
