"""The second half of a layer: one gated MLP, or a mixture of experts."""

from sluice.kernels.layers import Experts, Linear, Routing
from sluice.kernels.ops import Input, Ops, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.services.worker.models.scope import Scope
from sluice.shared.model.config import ExpertConfig


class Mlp:
    """A gated MLP: down(silu(gate(x)) * up(x))."""

    def __init__(self, scope: Scope, module: str, inner: int) -> None:
        hidden, bias = scope.config.hidden_size, scope.config.mlp_bias
        self.gate_up = scope.linear(module, hidden, bias, gate_proj=inner, up_proj=inner)
        self.down = scope.linear(module, inner, bias, down_proj=hidden)
        self.reader: Linear | None = self.gate_up  # of its input
        self.kind: tuple[bool, ...] = self.gate_up.scales is None, self.down.scales is None

    def forward(self, ops: Ops, x: Input) -> SplitKPartials:
        return ops.linear_partials(ops.gated_linear(x, self.gate_up), self.down)


class Moe:
    """A mixture of experts, with its router and any shared experts."""

    reader = None  # the router reads its input in 16 bits

    def __init__(self, scope: Scope, config: ExpertConfig) -> None:
        hidden, count, inner = scope.config.hidden_size, config.count, config.inner
        gate_up = {f"{n}.{part}_proj": inner for n in range(count) for part in ("gate", "up")}
        down = {f"{n}.down_proj": hidden for n in range(count)}
        self.gate_up = scope.linear("mlp.experts", hidden, False, **gate_up)
        self.down = scope.linear("mlp.experts", inner, False, **down)
        if config.corrected:
            router = scope.tensor("mlp.gate.weight", count, hidden, dtype="float32")
            bias = scope.tensor("mlp.gate.e_score_correction_bias", count, dtype="float32")
        else:
            router, bias = scope.tensor("mlp.gate.weight", count, hidden), None
        routing = Routing(
            count,
            config.chosen,
            config.scoring,
            config.groups,
            config.chosen_groups,
            config.normalize,
            config.scale,
        )
        self.experts = Experts(routing, router, self.gate_up, self.down, bias, scope.number)
        self.kind: tuple[bool, ...] = True, self.gate_up.scales is None, self.down.scales is None
        self.shared = None
        if config.shared_inner:
            self.shared = Mlp(scope, "mlp.shared_experts", config.shared_inner)
            self.kind += self.shared.kind

    def forward(self, ops: Ops, x: Tensor) -> SplitKPartials:
        shared = None
        if self.shared:
            shared = ops.linear(ops.gated_linear(x, self.shared.gate_up), self.shared.down)
        return ops.experts(x, self.experts, shared)


def declare_mlp(scope: Scope) -> Mlp | Moe:
    experts = scope.config.experts
    if experts and scope.is_among(experts.layers):
        return Moe(scope, experts)
    return Mlp(scope, "mlp", scope.config.intermediate_size)
