"""Renames a checkpoint's tensors to the names that the models declare."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from sluice.services.worker.weights.checkpoint import safe_copy
from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.folder import refuse_paddle_layout

Tensors = dict[str, np.ndarray]

STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_scale|_scale_inv)")
LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
MTP_LAYER = ".eh_proj.weight"  # only a layer for multi-token prediction has this
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing put into a name.
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
WRAPPERS |= {"language_model", "text_model"}  # and a multimodal model, around its text model
# Saved without its head, a model has no prefix.
BASE_MODEL: tuple[str, ...] = ("embed_tokens", "layers.", "norm.", "per_layer_")
BASE_MODEL += ("visual.", "vision_model.", "vision_tower.", "connector.", "embed_vision.")
BASE_MODEL += ("vision_embedder.",)
LARGEST_BOUND = 65504.0  # fits every served type
KV_SCALE = re.compile(
    r"(.*\.self_attn)\.(?:(?:attn\.|[qkv]+_proj\.)?(k|v|kv)_scale|(k|v)_proj\.output_scale)"
)
UNSERVED = re.compile(
    # Multi-token prediction, and the parts that see and hear.
    r"(model\.)?(mtp[._]|(visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.)"
    r"|(model\.)?(embed_vision|embed_audio|vision_embedder|mm_projector|connector)\."
    # Older exports store the rope's frequencies, which the config determines.
    r"|.*rotary_emb\.inv_freq$"
    # Activations get a scale as they are used.
    r"|.*[._](input_scale|input_scale_ub|activation_scale|q_scale|prob_scale)$"
    r"|.*(?<![kv]_proj)[._]output_scale$"
)


class TensorNames:
    """Gives stored tensors their served names: by common rules, and by the model's family's."""

    def __init__(self, config: ModelConfig | None = None, tower: tuple[str, ...] = ()) -> None:
        """`tower` has how the names of the vision tower's tensors start, if that is served."""
        self._tower = tower
        self.draft = ""  # how the names of a draft head's tensors start, if one is served
        self._layers = config.layers if config else ()
        self._family = config.family if config else None
        self._renames = config.family.renames if config else {}
        self._splits = config.family.splits if config else {}

    def is_served(self, name: str) -> bool:
        """False for a tensor that is never read, such as an audio tower's."""
        return self.in_tower(name := unwrapped(name)) or not UNSERVED.match(
            name.removeprefix(self.draft)
        )

    def in_tower(self, name: str) -> bool:
        return name.startswith(self._tower)

    def in_draft_head(self, name: str) -> bool:
        return bool(self.draft) and name.startswith(self.draft)

    def renamed(self, name: str) -> str:
        """Return a stored tensor's name in the model's terms, before it is split."""
        name = unwrapped(name)
        for stored, served in self._renames.items():
            if not (stored in served and served in name):  # a served name stays as it is
                name = name.replace(stored, served)
        return name

    def stored_modules(self, module: str) -> list[str]:
        """List the names by which a checkpoint's config may mean one of the model's modules."""
        names, parent = [module], module.rpartition(".")[0]
        if self.splitter(f"{parent}.weight"):
            names.append(parent)
        return self._family.stored_modules(*names) if self._family else names

    def splitter(self, name: str) -> Callable[[np.ndarray], Tensors] | None:
        """Return the family's way to take apart the tensor of this new name, if it has one."""
        if (layer := LAYER.match(name)) and int(layer[1]) < len(self._layers):
            name = _plain_scale(name)
            for pattern, split in self._splits.items():
                if re.search(pattern, name):
                    return partial(split, self._layers[int(layer[1])], name)
        return None

    def served(self, stored: Tensors, folder: Path | str) -> Tensors:
        """Return the tensors under the model's names.

        Stacked experts become a view each, and unserved layers for multi-token prediction go.
        """
        tensors = {self.renamed(name): values for name, values in stored.items()}
        refuse_paddle_layout(folder, tensors)
        mtp = tuple(name.removesuffix(MTP_LAYER) + "." for name in tensors if MTP_LAYER in name)
        result: Tensors = {}
        for stored_name, values in stored.items():
            if (name := self.renamed(stored_name)).startswith(mtp) and not self.in_draft_head(name):
                continue
            if split := self.splitter(name):
                try:
                    own = split(values)
                except (ValueError, IndexError) as error:
                    raise SluiceError(
                        f"{stored_name} in {folder} has the shape {values.shape}, which does not "
                        "fit config.json."
                    ) from error
            elif self.in_tower(name) and not values.ndim:  # a bound, which starts out infinite
                own = {name: safe_copy(values).reshape(1).clip(-LARGEST_BOUND, LARGEST_BOUND)}
            elif stack := STACKED.fullmatch(name):
                own = _unstacked(tensors, stack, folder)
            elif scale := KV_SCALE.fullmatch(name):
                own = {f"{scale[1]}.{part}_scale": values for part in scale[2] or scale[3]}
            else:
                own = {_plain_scale(name): values}
            if twice := [key for key in own if key in result]:
                raise SluiceError(f"The checkpoint in {folder} has {twice[0]} under two names.")
            result.update(own)
        return result


def unwrapped(name: str) -> str:
    """Return a name without what wrappers add, and with the model's prefix."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    return f"model.{name}" if name.startswith(BASE_MODEL) else name


def _plain_scale(name: str) -> str:
    """DeepSeek's `weight_scale_inv` is the others' `weight_scale`."""
    return name.removesuffix("_inv") if name.endswith("_scale_inv") else name


def _unstacked(tensors: Tensors, match: re.Match[str], folder: Path | str) -> Tensors:
    """Split a stack of [experts, rows, inputs] by expert. In gate_up, the gate comes first."""
    (module, kind, suffix), stack = match.groups(), tensors[match[0]]
    parts, weights = kind.split("_"), tensors.get(f"{module}.{kind}_proj", stack)
    if suffix and stack.size == 1:  # one scale for all
        stack = np.broadcast_to(stack.reshape(1), weights.shape[:1] or (1,))
    if suffix and stack.ndim and stack.size == len(stack):  # one for each expert
        stack = stack.reshape(-1, 1).repeat(len(parts), axis=1)
    if weights.ndim != 3 or stack.ndim < 2 or stack.shape[1] % len(parts):
        raise SluiceError(
            f"{match[0]} in {folder} has the shape {tensors[match[0]].shape}, "
            "which is no stack of experts."
        )
    size, suffix = stack.shape[1] // len(parts), suffix.removesuffix("_inv")
    return {
        f"{module}.{expert}.{part}_proj.weight{suffix}": values[n * size : (n + 1) * size]
        for expert, values in enumerate(stack)
        for n, part in enumerate(parts)
    }
