"""Estimates what a step costs from the model's sizes, so that the scheduler can weigh drafts."""

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.weights.parameters import HEAD, Parameters
from sluice.shared.model.config import ModelConfig
from sluice.shared.speculation import StepCosts


def step_costs(
    config: ModelConfig, params: Parameters, layout: CacheLayout, backend: Backend
) -> StepCosts:
    chosen, (active, experts, draft_head) = _chosen_share(config), _weigh(config, params)
    if draft_head:
        shares_head = f"{params.names.draft}{HEAD}" not in params.named
        draft_head += params.named[HEAD].nbytes * shares_head + backend.step_overhead / 16
    token, lone = token_work(config, params) / backend.ridge, active + backend.step_overhead
    context = sum(region.nbytes for region in layout.groups[0]) / layout.block_size
    return StepCosts(token / lone, context / lone, experts / lone, chosen, draft_head / lone)


def token_work(config: ModelConfig, params: Parameters) -> float:
    """Estimate a token's arithmetic, in FLOP of 16 bits."""
    active = _weigh(config, params)[0]
    if params.quantization and not all(one.rounds_inputs for one in params.quantization.formats):
        return 4 * active  # there are fewer bytes, and the arithmetic stays in 16 bits
    return active


def _chosen_share(config: ModelConfig) -> float:
    return config.experts.chosen / config.experts.count if config.experts else 0.0


def _weigh(config: ModelConfig, params: Parameters) -> tuple[float, float, float]:
    """Count the bytes that a lone token reads, those of all experts, and a draft's."""
    names, chosen = params.names, _chosen_share(config)
    experts = active = draft_head = 0.0
    for name, param in params.named.items():
        is_expert = ".experts." in name
        if name.endswith("embed_tokens.weight") or names.in_tower(name):
            continue
        if names.in_draft_head(name):
            draft_head += param.nbytes * (chosen if is_expert else 1)
        else:
            active += param.nbytes * (chosen if is_expert else 1)
            experts += param.nbytes * is_expert
    return active, experts, draft_head
