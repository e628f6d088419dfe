"""The config of a draft head: a model's own for multi-token prediction (MTP), or EAGLE-3's."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sluice.shared.errors import SluiceError
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.delta import DeltaConfig
from sluice.shared.model.families.registry import FAMILIES
from sluice.shared.model.fields import RawConfig, convert, read_bool, read_int, without_nulls
from sluice.shared.model.layers import LayerConfig
from sluice.shared.model.overrides import NO_OVERRIDES, Overrides, read_config_json
from sluice.shared.model.quantization import UnsupportedError

QWEN_TYPES = ("qwen3_5", "qwen3_next")  # how the model types start, whose head is `mtp.*`
DEEPSEEK_TYPES = ("deepseek_", "kimi_k2", "glm4_moe", "glm_moe")  # ...or one more layer
EAGLE_TYPES = ("llama", "qwen3")
EAGLE_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class MtpConfig:
    """A model's first layer for multi-token prediction, and the names of its parts."""

    layer: LayerConfig
    prefix: str  # of all its tensors
    layer_name: str
    embedding_norm: str  # these four follow the prefix
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True)
class EagleConfig:
    """An EAGLE-3 head: one layer over three of the model's hidden states."""

    folder: Path
    model: ModelConfig  # of that layer. Its vocabulary is the head's own
    taps: tuple[int, ...]  # the model's layers whose inputs it reads. One past the last is the end
    norm_before_residual: bool
    norm_before_fc: bool  # it norms those states as one...
    fc_norm: bool  # ...or each by itself
    norm_output: bool  # a later draft starts from its final norm


def read_mtp_config(folder: Path, config: ModelConfig, overrides: Overrides) -> MtpConfig:
    """Its layer is like the model's last, with the first attention, which has any indexer."""
    raw, kind = read_config_json(folder, overrides), config.model_type
    mixer = next(own.mixer for own in config.layers if not isinstance(own.mixer, DeltaConfig))
    layer = replace(config.layers[-1], mixer=mixer)
    if kind.startswith(QWEN_TYPES) and raw.get("mtp_num_hidden_layers", 1):
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        return MtpConfig(layer, "mtp", "mtp.layers.0", *norms, "fc", "norm")
    if kind.startswith(DEEPSEEK_TYPES) and raw.get("num_nextn_predict_layers"):
        name = f"model.layers.{config.num_hidden_layers}"
        return MtpConfig(layer, name, name, "enorm", "hnorm", "eh_proj", "shared_head.norm")
    raise SluiceError(
        f"--speculative-config asks for mtp, and the {kind} model in {folder} has no head for that "
        "which Sluice reads. Those of Qwen3.5, Qwen3-Next, DeepSeek and GLM are. Try suffix."
    )


def read_eagle_config(folder: Path, target: ModelConfig) -> EagleConfig:
    """Read the config.json that EAGLE's own code, SpecForge, ModelOpt or speculators writes."""
    outer, path = without_nulls(read_config_json(folder, NO_OVERRIDES)), folder / "config.json"
    try:
        raw = without_nulls(dict(outer.get("transformer_layer_config", outer)))
        _check_eagle(outer, raw, target)
        raw = (family := FAMILIES[raw["model_type"]]).defaults | raw
        fields = {key: raw[key] for key in ("model_type", "hidden_size", "rms_norm_eps")}
        fields["vocab_size"] = outer.get("draft_vocab_size", target.vocab_size)
        fields["max_position_embeddings"] = target.max_position_embeddings
        model = replace(msgspec.convert(fields, ModelConfig), layers=(family.read_layer(raw, 0),))
        taps = _read_taps(outer, target.num_hidden_layers)
        options = outer | without_nulls(dict(outer.get("eagle_config", {})))
        config = EagleConfig(folder, model, taps, *(read_bool(options, key) for key in EAGLE_NORMS))
        if not read_bool(options, "use_aux_hidden_state", True):
            raise UnsupportedError("a head that reads only the last hidden state")
        if config.norm_before_fc and config.fc_norm:
            raise UnsupportedError("both norm_before_fc and fc_norm")
        return config
    except UnsupportedError as error:
        raise SluiceError(f"{path} asks for {error}, which Sluice does not support.") from error
    except KeyError as error:
        raise SluiceError(f"{path} has no {error}.") from error
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise SluiceError(f"{path} is no EAGLE-3 head for this model: {error}.") from error


def _check_eagle(outer: RawConfig, raw: RawConfig, target: ModelConfig) -> None:
    if (kind := outer.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"it is for {kind}")
    if raw["model_type"] not in EAGLE_TYPES:
        raise UnsupportedError(f"a head whose layer is of the type {raw['model_type']!r}")
    if (layers := read_int(raw, "num_hidden_layers")) != 1:
        raise UnsupportedError(f"a head of {layers} layers")
    if outer.get("quantization_config"):
        raise UnsupportedError("a quantised head")
    hidden = outer.get("target_hidden_size", raw["hidden_size"])
    for what, own, served in [
        ("hidden size", hidden, target.hidden_size),
        ("vocabulary", raw["vocab_size"], target.vocab_size),
    ]:
        if own != served:
            raise ValueError(f"it is for a {what} of {own}, and the model has {served}")


def _read_taps(raw: RawConfig, layers: int) -> tuple[int, ...]:
    """Within `eagle_config` the ids name the layers whose outputs are read, and not the inputs.

    But ids that reach one past the last layer can only be of inputs.
    """
    taps, nested = (2, layers // 2, layers - 3), dict(raw.get("eagle_config", {})).get(TAPS)
    if ids := raw.get(TAPS, nested):
        listed = convert(TAPS, ids, list[int], "a list of layers")
        taps = tuple(layer + (TAPS not in raw and layers not in listed) for layer in listed)
    if not all(0 <= tap <= layers for tap in taps):
        raise ValueError(f"it reads the inputs of layers {list(taps)}, and the model has {layers}")
    return taps
