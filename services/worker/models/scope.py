"""Declaring a layer's parameters and cache, by their names within it."""

from dataclasses import dataclass, field, replace
from typing import Self

from sluice.kernels.layers import Linear, LoraTarget, Norm
from sluice.kernels.runtime.base import DType, Tensor
from sluice.kernels.state.kv_pool import CacheLayout
from sluice.services.worker.models.rope import rope_table
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.layers import Rope


@dataclass(frozen=True)
class Scope:
    """The name under which the model, or one of its layers, declares what it needs."""

    config: ModelConfig
    params: Parameters
    layout: CacheLayout
    context: int
    name: str = "model"
    ropes: dict[Rope, Tensor] = field(default_factory=dict)  # shared by all of a model's scopes

    @property
    def number(self) -> int:
        return int(self.name.rpartition(".")[2])

    def layer(self, number: int) -> Self:
        return replace(self, name=f"model.layers.{number}")

    def tensor(self, part: str, *shape: int, dtype: DType | None = None) -> Tensor:
        return self.params.declare({f"{self.name}.{part}": shape}, dtype)

    def norm(self, part: str, width: int, eps: float | None = None) -> Norm:
        weight = self.tensor(f"{part}.weight", width)
        return Norm(weight, eps or self.config.rms_norm_eps, self.config.norm_offset)

    def linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        linear = self.params.linear(self._names(module, outputs), inputs, bias)
        return linear._replace(lora=self.lora(module, inputs, **outputs))

    def wide_linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        """Declare a linear layer that is never served in FP8."""
        linear = self.params.linear(self._names(module, outputs), inputs, bias, wide=True)
        return linear._replace(lora=self.lora(module, inputs, **outputs))

    def lora(self, module: str, inputs: int, **outputs: int) -> LoraTarget | None:
        """Declare that adapters may change a linear layer, if they are enabled."""
        parts = self.params.lora
        return parts.declare(self._names(module, outputs), inputs) if parts else None

    def rope(self, rope: Rope) -> Tensor:
        """Return a rope's table, which the layers that have this rope share."""
        if rope not in self.ropes:
            self.ropes[rope] = self.params.runtime.tensor(rope_table(rope, self.context), "float32")
        return self.ropes[rope]

    def _names(self, module: str, outputs: dict[str, int]) -> dict[str, int]:
        prefix = f"{self.name}.{module}" if module else self.name
        return {f"{prefix}.{part}": size for part, size in outputs.items()}
