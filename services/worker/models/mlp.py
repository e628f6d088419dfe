"""The second half of a layer: one gated MLP, a mixture of experts, or the two side by side."""

from dataclasses import replace

from sluice.kernels.layers import (
    GELU_TANH,
    SILU,
    Activation,
    Branch,
    Experts,
    Linear,
    Norm,
    Routing,
    clamped_swiglu,
)
from sluice.kernels.ops import Input, Ops, SplitKPartials
from sluice.kernels.runtime.base import Tensor
from sluice.services.worker.models.scope import Scope
from sluice.shared.model.layers import (
    ActivationConfig,
    ExpertConfig,
    LayerConfig,
    MlpConfig,
    Swiglu,
)
from sluice.shared.model.weight_formats import WeightFormat


class Mlp:
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    whole = False  # each rank's result is a part of a sum

    def __init__(self, scope: Scope, config: MlpConfig, module: str = "mlp") -> None:
        hidden, inner = scope.config.hidden_size, config.intermediate_size
        gate_up = scope.linear(module, hidden, config.bias, gate_proj=inner, up_proj=inner)
        self.gate_up = gate_up._replace(activation=activation_of(config.activation))
        self.down = scope.linear(module, inner, config.bias, down_proj=hidden)
        self.reader: Linear | None = self.gate_up  # of its input
        self.kind: tuple[WeightFormat, ...] = self.gate_up.format, self.down.format

    def forward(self, ops: Ops, x: Input, residual: Tensor) -> SplitKPartials:
        return ops.linear_partials(ops.gated_linear(x, self.gate_up), self.down)


class Moe:
    """A mixture of experts, with its router and any shared experts."""

    whole = False

    def __init__(self, scope: Scope, config: ExpertConfig) -> None:
        self.experts = _experts(scope, config)
        self.kind = _kind_of(self.experts)
        self.shared = Mlp(scope, config.shared, "mlp.shared_experts") if config.shared else None
        if self.shared:
            self.kind += self.shared.kind
        self.reader = None if self.shared else Linear(self.experts.router)

    def forward(self, ops: Ops, x: Tensor, residual: Tensor) -> SplitKPartials:
        shared = None
        if self.shared:
            shared = ops.linear(ops.gated_linear(x, self.shared.gate_up), self.shared.down)
        return ops.experts(x, self.experts, shared)


class MlpBesideMoe:
    """An MLP and experts, each between norms of its own. The router has its own as well."""

    whole = True  # the norms need sums over all ranks

    def __init__(self, scope: Scope, dense: MlpConfig, sparse: ExpertConfig) -> None:
        hidden, eps = scope.config.hidden_size, scope.config.rms_norm_eps
        self.mlp = Mlp(scope, dense)
        self.experts = replace(
            _experts(scope, sparse),
            router_norm=Norm(scope.tensor("mlp.gate.norm", hidden), eps, gain=hidden**-0.5),
            output_scales=scope.tensor("mlp.gate.expert_gains", sparse.count),
        )
        self.experts_norm = scope.norm("pre_feedforward_layernorm_2", hidden)
        self.post_norms = [scope.norm(f"post_feedforward_layernorm_{n}", hidden) for n in (1, 2)]
        self.reader, self.kind = self.mlp.reader, self.mlp.kind + _kind_of(self.experts)

    def forward(self, ops: Ops, x: Input, residual: Tensor) -> SplitKPartials:
        dense = ops.linear(ops.gated_linear(x, self.mlp.gate_up), self.mlp.down)
        x = ops.add_norm(residual, None, self.experts_norm)
        sparse = ops.experts(x, self.experts, residual=residual)
        return ops.add_branches(*map(Branch, (dense, sparse), self.post_norms))


def declare_mlp(scope: Scope, layer: LayerConfig) -> Mlp | Moe | MlpBesideMoe:
    if not layer.experts:
        assert layer.mlp
        return Mlp(scope, layer.mlp)
    return MlpBesideMoe(scope, layer.mlp, layer.experts) if layer.mlp else Moe(scope, layer.experts)


def activation_of(config: ActivationConfig) -> Activation:
    if isinstance(config, Swiglu):
        return clamped_swiglu(config.alpha, config.limit)
    return {"silu": SILU, "gelu_tanh": GELU_TANH}[config]


def _experts(scope: Scope, config: ExpertConfig) -> Experts:
    hidden, count, expert = scope.config.hidden_size, config.count, config.expert
    inner = expert.intermediate_size
    gates_and_ups = {f"{n}.{part}_proj": inner for n in range(count) for part in ("gate", "up")}
    downs = {f"{n}.down_proj": hidden for n in range(count)}
    gate_up = scope.linear("mlp.experts", hidden, expert.bias, **gates_and_ups)
    correction = None
    if config.corrected:
        correction = scope.tensor("mlp.gate.e_score_correction_bias", count, dtype="float32")
    return Experts(
        routing=Routing(
            count,
            config.chosen,
            config.scoring,
            config.groups,
            config.chosen_groups,
            config.normalize,
            config.scale,
        ),
        router=scope.tensor(
            "mlp.gate.weight", count, hidden, dtype="float32" if config.corrected else None
        ),
        gate_up=gate_up._replace(activation=activation_of(expert.activation)),
        down=scope.linear("mlp.experts", inner, expert.bias, **downs),
        bias=correction,
        layer=scope.number,
        router_bias=scope.tensor("mlp.gate.bias", count) if config.router_bias else None,
        shared_gate=(
            scope.tensor("mlp.shared_expert_gate.weight", 1, hidden) if config.shared_gate else None
        ),
        router_lora=scope.lora("mlp", hidden, gate=count),
        gate_lora=scope.lora("mlp", hidden, shared_expert_gate=1) if config.shared_gate else None,
    )


def _kind_of(experts: Experts) -> tuple[WeightFormat, ...]:
    return experts.gate_up.format, experts.down.format
