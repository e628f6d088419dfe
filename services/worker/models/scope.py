"""Declaring a layer's parameters, by their names within it."""

from dataclasses import dataclass

from sluice.kernels.layers import Linear, Norm
from sluice.kernels.runtime.base import DType, Tensor
from sluice.services.worker.weights.parameters import Parameters
from sluice.shared.model.config import ModelConfig


@dataclass(frozen=True)
class Scope:
    """One decoder layer's name, under which it declares its parameters."""

    name: str  # such as model.layers.7
    config: ModelConfig
    params: Parameters

    @property
    def number(self) -> int:
        return int(self.name.rpartition(".")[2])

    def is_among(self, layers: tuple[int, ...]) -> bool:
        return self.number in layers

    def tensor(self, part: str, *shape: int, dtype: DType | None = None) -> Tensor:
        return self.params.declare({f"{self.name}.{part}": shape}, dtype)

    def norm(self, part: str, width: int, eps: float | None = None) -> Norm:
        return Norm(self.tensor(f"{part}.weight", width), eps or self.config.rms_norm_eps)

    def linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        return self.params.linear(self._names(module, outputs), inputs, bias)

    def wide_linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        """Declare a linear layer that is never served in FP8."""
        return self.params.linear(self._names(module, outputs), inputs, bias, wide=True)

    def _names(self, module: str, outputs: dict[str, int]) -> dict[str, int]:
        return {f"{self.name}.{module}.{part}": size for part, size in outputs.items()}
