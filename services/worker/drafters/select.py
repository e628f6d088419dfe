"""The drafter of each method of --speculative-config."""

from sluice.services.worker.drafters.lookup import NgramDrafter, SuffixDrafter
from sluice.services.worker.step.drafter import Drafter
from sluice.services.worker.step.graphs import Graphs


def select_drafter(graphs: Graphs, ranks: int) -> Drafter:
    speculation = graphs.ops.rows.bounds.speculation
    if not speculation.tokens:
        return Drafter()
    if speculation.method == "suffix":
        return SuffixDrafter(graphs.ops, ranks)
    return NgramDrafter(graphs.ops)
