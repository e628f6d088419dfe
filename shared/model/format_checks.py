"""The formats that a server takes for a folder, and whether they fit its widths and its ranks."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from sluice.shared.errors import SluiceError
from sluice.shared.model.checkpoint_id import locate_tensors
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.delta import DeltaConfig
from sluice.shared.model.layers import AttentionConfig, LatentConfig, LayerConfig
from sluice.shared.model.quantization import Quantization, read_quantization
from sluice.shared.model.weight_formats import FourBit
from sluice.shared.settings import Settings

EXPERT_OUTPUT = "mlp.experts.0.down_proj"
WIDE_TYPES = ("float16", "bfloat16", "float32")
WIDE_WEIGHT = re.compile(r"(.*layers\.\d+\..*?)(\.weight|(?<=\.experts)\.(gate_up|down)_proj)")


def served_quantization(folder: Path, settings: Settings) -> Quantization | None:
    """Return the checkpoint's own quantization, or else that of --quantization."""
    stored = read_quantization(folder, settings.hf_overrides)
    if not (stored and stored.four_bit):
        return stored or (Quantization() if settings.quantization else None)
    if settings.quantization:
        raise SluiceError(
            f"{folder} is in {stored.formats[0].name}, and --quantization {settings.quantization} "
            "is for a checkpoint in 16 bits. Leave it out."
        )
    return replace(stored, spared=(*stored.spared, *_wide_modules(folder)))


def check_widths(config: ModelConfig, quantization: Quantization | None, ranks: int) -> None:
    """Refuse ranks that do not divide the model, and widths or shares that cut through a scale."""
    config.share(ranks)
    if not quantization:
        return
    for number, layer in enumerate(config.layers):
        for module, what, whole in _summed_layers(layer):
            name = f"model.layers.{number}.{module}"
            format = quantization.format_of(*config.family.stored_modules(name))
            unit, share = format.alignment[1], whole // ranks
            # The layers before it read the hidden state, nearly always in the same format.
            if isinstance(format, FourBit) and (whole % unit or config.hidden_size % unit):
                raise SluiceError(
                    f"{name} has {whole} inputs, the hidden_size is {config.hidden_size}, and "
                    f"{format.constraint}."
                )
            is_uneven = ".experts." in name and whole % unit == 0 and share > unit
            if ranks > 1 and share % unit and not is_uneven:
                raise SluiceError(
                    f"--tensor-parallel-size {ranks} cuts the model too fine: {what} of {whole} "
                    f"leaves each rank {share}, and {format.constraint}. "
                    f"Use {math.gcd(whole // unit, ranks)}, or the 16-bit checkpoint with "
                    "--quantization fp8."
                )
            if ranks > 1 and ".experts." in name and isinstance(format, FourBit) and format.ordered:
                raise SluiceError(
                    "Experts with desc_act cannot be cut among ranks, as each scatters its groups "
                    "over all of them. Leave out --tensor-parallel-size, or serve a checkpoint "
                    "that was quantised without desc_act."
                )


def expert_slices(
    config: ModelConfig, quantization: Quantization | None, ranks: int
) -> list[range]:
    """Deal the inner width of the routed experts out to the ranks, and cut through no scale.

    If equal slices would cut one, the first ranks get one block, or one group, more than the rest.
    """
    whole, unit = config.experts.expert.intermediate_size if config.experts else 0, 1
    for number, layer in enumerate(config.layers):
        if layer.experts and quantization and ranks > 1:
            names = config.family.stored_modules(f"model.layers.{number}.{EXPERT_OUTPUT}")
            unit = math.lcm(unit, quantization.format_of(*names).alignment[1])
    each, more = divmod(whole // unit, ranks)
    starts = [unit * (rank * each + min(rank, more)) for rank in range(ranks + 1)]
    return [range(*ends) for ends in pairwise(starts)]


def _wide_modules(folder: Path) -> list[str]:
    """List the layers that a checkpoint has in 16 bits, as a 4-bit one's config may not."""
    try:
        labels = [tensor.label for tensor in locate_tensors(folder).values()]
    except (SluiceError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return []  # before the download, or with --load-format dummy. Else the load says why
    names = (name for name, dtype, shape in labels if dtype in WIDE_TYPES and len(shape) > 1)
    return sorted({found[1] for name in names if (found := WIDE_WEIGHT.fullmatch(name))})


def _summed_layers(layer: LayerConfig) -> Iterator[tuple[str, str, int]]:
    """Yield the linear layers that ranks cut by their inputs: a name, its part, and its inputs."""
    if layer.mlp:
        yield "mlp.down_proj", "an MLP", layer.mlp.intermediate_size
    if experts := layer.experts:
        yield EXPERT_OUTPUT, "an MLP", experts.expert.intermediate_size
        if experts.shared:
            yield "mlp.shared_experts.down_proj", "a shared MLP", experts.shared.intermediate_size
    if isinstance(mixer := layer.mixer, DeltaConfig):
        yield "linear_attn.out_proj", "a delta net", mixer.sizes["v"]
    elif isinstance(mixer, AttentionConfig | LatentConfig):
        width = mixer.head_dim if isinstance(mixer, AttentionConfig) else mixer.v_head_dim
        yield "self_attn.o_proj", "attention", mixer.num_attention_heads * width
