"""Estimates what a step costs from the model's sizes, so that the scheduler can weigh drafts."""

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.weights.parameters import HEAD, Parameters
from sluice.shared.model.config import ModelConfig
from sluice.shared.speculation import StepCosts


def step_costs(
    config: ModelConfig, params: Parameters, layout: CacheLayout, backend: Backend
) -> StepCosts:
    names, sparse = params.names, config.experts
    chosen = sparse.chosen / sparse.count if sparse else 0.0
    experts = active = draft_head = 0.0  # in bytes. The last two are what a lone token reads
    for name, param in params.named.items():
        is_expert = ".experts." in name
        if name.endswith("embed_tokens.weight") or names.in_tower(name):
            continue
        if names.in_draft_head(name):
            draft_head += param.nbytes * (chosen if is_expert else 1)
        else:
            active += param.nbytes * (chosen if is_expert else 1)
            experts += param.nbytes * is_expert
    if draft_head:
        shares_head = f"{names.draft}{HEAD}" not in params.named
        draft_head += params.named[HEAD].nbytes * shares_head + backend.step_overhead / 16
    token, lone = active / backend.ridge, active + backend.step_overhead
    if params.quantization and not all(one.rounds_inputs for one in params.quantization.formats):
        token *= 4  # there are fewer bytes, and the arithmetic stays in 16 bits
    context = sum(region.nbytes for region in layout.groups[0]) / layout.block_size
    return StepCosts(token / lone, context / lone, experts / lone, chosen, draft_head / lone)
