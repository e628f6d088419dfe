"""The gated delta net of Qwen3.5 and Qwen3-Next."""

from sluice.kernels.layers import Columns, Linear, Norm
from sluice.kernels.mixers.delta import TAPS, DeltaHeads, DeltaLayer
from sluice.kernels.ops import Input
from sluice.kernels.runtime.base import Tensor
from sluice.services.worker.models.mixer import ForwardPass
from sluice.services.worker.models.scope import Scope
from sluice.shared.model.delta import DeltaConfig

MODULE = "linear_attn"


class DeltaNet:
    """A layer's gated delta net."""

    def __init__(self, scope: Scope, config: DeltaConfig) -> None:
        hidden, sizes = scope.config.hidden_size, config.sizes
        self.spec = heads = DeltaHeads(
            config.num_key_heads,
            config.num_value_heads,
            config.key_head_dim,
            config.value_head_dim,
        )
        outputs = list(zip(config.projections, sizes.values(), strict=True))
        wide, narrow = dict(outputs[:4]), dict(outputs[4:])
        self._widths = sum(wide.values()), sum(narrow.values())
        self._narrow: Linear | None = None
        if scope.params.quantization:  # an error in a decay compounds, so b and a stay in 16 bits
            self._wide = scope.linear(MODULE, hidden, False, **wide)
            self._narrow = scope.wide_linear(MODULE, hidden, False, **narrow)
        else:
            self._wide = scope.linear(MODULE, hidden, False, **wide, **narrow)
        self.reader = None if self._narrow else self._wide
        self.output = scope.linear(MODULE, sizes["v"], False, out_proj=hidden)
        self.kind = self._wide.format

        name = f"{scope.name}.{MODULE}"
        taps = {f"{name}.conv1d.{part}.weight": (sizes[part], 1, TAPS) for part in "qkv"}
        norm = scope.tensor(f"{MODULE}.norm.weight", heads.value_width)  # not 1 + w, as others are
        self.layer = DeltaLayer(
            heads=heads,
            states=heads.declare_states(scope.layout, name, scope.params.dtype),
            convolution=scope.params.declare(taps),
            log_rates=scope.tensor(f"{MODULE}.A_log", heads.values, dtype="float32"),
            decay_bias=scope.tensor(f"{MODULE}.dt_bias", heads.values, dtype="float32"),
            norm=Norm(norm, scope.config.rms_norm_eps),
        )

    def forward(self, step: ForwardPass, x: Input) -> Tensor:
        ops, (wide, narrow) = step.ops, self._widths
        projected = ops.linear(x, self._wide)
        if self._narrow:
            gates = Columns(ops.linear(x, self._narrow), 0, narrow)
        else:
            gates = Columns(projected, wide, narrow)
        mixer = ops.mixer(self.spec)
        return mixer.delta_net(step.batch, Columns(projected, 0, wide), gates, self.layer)
