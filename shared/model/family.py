"""What a model family declares: its config, its layer and its tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from sluice.shared.model.fields import RawConfig
from sluice.shared.model.layers import LayerConfig

# Takes a layer, a stored tensor's name and its values. Returns the tensors in it, by served name.
Splitter = Callable[[LayerConfig, str, np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Family:
    """How one `model_type`'s folder becomes a ModelConfig, and tensors under the served names."""

    defaults: RawConfig  # transformers' own, for keys that config.json may leave out
    read_layer: Callable[[RawConfig, int], LayerConfig]  # by its number
    read_model: Callable[[RawConfig], RawConfig] = lambda raw: {}  # further fields of ModelConfig
    # What a key means when it is null, where that differs from leaving it out.
    nulls: RawConfig = field(default_factory=dict)
    # A part of a stored tensor's name, and what it is in the served name. They apply in turn.
    renames: Mapping[str, str] = field(default_factory=dict)
    # A pattern in the new name of a layer's tensor that holds several, and what takes them apart.
    splits: Mapping[str, Splitter] = field(default_factory=dict)
    mxfp4: bool = False  # its experts may be stacked in MXFP4, under the quant_method of that name

    def stored_modules(self, *modules: str) -> list[str]:
        """List the names that some of the model's modules may have in a checkpoint."""
        names = list(modules)
        for stored, served in self.renames.items():
            names += [f"{name}.".replace(served, stored).removesuffix(".") for name in names]
        return list(dict.fromkeys(names))


def split_rows(name: str, values: np.ndarray, **sizes: int) -> dict[str, np.ndarray]:
    """Cut a module's weight, bias or FP8 scales by rows, into submodules of these names and sizes.

    Tensor parallel then cuts each of them by itself.
    """
    module, _, kind = name.rpartition(".")
    if values.size == 1:  # one scale for all
        return {f"{module}.{part}.{kind}": values for part in sizes}
    ends = np.cumsum(list(sizes.values())) * len(values) // sum(sizes.values())
    parts = zip(sizes, np.split(values, ends[:-1]), strict=True)
    return {f"{module}.{part}.{kind}": own for part, own in parts}
