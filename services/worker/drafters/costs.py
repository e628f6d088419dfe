"""Estimates what a step costs from the model's sizes, so that the scheduler can weigh drafts."""

from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.backends.base import Backend
from sluice.services.worker.weights.parameters import EMBEDDING, Parameters
from sluice.shared.model.config import ModelConfig
from sluice.shared.speculation import StepCosts


def step_costs(
    config: ModelConfig, params: Parameters, layout: CacheLayout, backend: Backend
) -> StepCosts:
    read = (name for name in params.named if name != EMBEDDING and not params.names.in_tower(name))
    sizes = {name: params.named[name].nbytes for name in read}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    chosen = config.experts.chosen / config.experts.count if config.experts else 0.0
    active = sum(sizes.values()) - experts * (1 - chosen)
    token, lone = active / backend.ridge, active + backend.step_overhead
    if params.quantization and not all(one.rounds_inputs for one in params.quantization.formats):
        token *= 4  # there are fewer bytes, and the arithmetic stays in 16 bits
    context = sum(region.nbytes for region in layout.groups[0]) / layout.block_size
    return StepCosts(token / lone, context / lone, experts / lone, chosen)
