"""How a model that gives an embedding or scores, and no text, makes them of its hidden states.

    tokens ─▶ decoder ─▶ pooling modes ─▶ score head ─▶ dimensions ─▶ activation
              └────────── in the worker ────────────┘  └───── in the gateway ────┘

A classifier is read by transformers' rules, an embedding model by sentence-transformers', and the
flags beat both.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sluice.shared.errors import SluiceError
from sluice.shared.model.fields import RawConfig, convert, read_int, without_nulls
from sluice.shared.model.folder import MODULES, read_json, read_text
from sluice.shared.model.layers import Size
from sluice.shared.model.quantization import UnsupportedError
from sluice.shared.settings import Settings

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PoolingActivation = Literal["normalize", "softmax", "sigmoid", "none"]

# The switches that older sentence-transformers saved, in the order in which it joins the vectors.
MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
VLLM_MODES: dict[str, PoolingMode] = {"LAST": "lasttoken", "MEAN": "mean", "CLS": "cls"}
# The keys of config.json that are read here, and so may be overridden.
POOLING_KEYS = {"id2label", "label2id", "num_labels", "problem_type", "pad_token_id"}
POOLING_KEYS |= {"is_matryoshka", "matryoshka_dimensions"}
# Any other key of sentence_bert_config.json must be off, or have the value here.
READ_KEYS = ("max_seq_length", "modality_config", "unpad_inputs")
PLAIN_VALUES = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}


class PoolingConfig(Struct, frozen=True, kw_only=True):
    """What a pooling model computes of an input. One with labels is a classifier."""

    modes: tuple[PoolingMode, ...] = ("lasttoken",)  # their vectors are joined
    labels: tuple[str, ...] = ()
    activation: PoolingActivation = "normalize"
    use_activation: bool = True  # these three are defaults, which a request may change
    dimensions: int | None = None
    default_prompt: str = ""
    allowed_dimensions: tuple[int, ...] = ()  # empty: any
    prompts: tuple[tuple[str, str], ...] = ()  # names, with the texts to put before an input
    pools_prompt: bool = True
    as_chat: bool = False  # a text goes through the chat template, as a user's message
    max_tokens: int | None = None  # the default of --max-model-len
    pad_token_id: int | None = None  # a classifier scores the last token that is not this

    @property
    def reads_every_token(self) -> bool:
        return self.modes != ("lasttoken",)

    def width(self, hidden_size: int) -> int:
        """Count the numbers that the worker gives for an input."""
        return len(self.labels) or len(self.modes) * hidden_size


class SavedModule(Struct):
    """An entry of sentence-transformers' modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Its class, whose module differs between releases. One from elsewhere keeps its path."""
        is_builtin = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_builtin else self.type


class PoolerFlags(Struct, forbid_unknown_fields=True):
    """--pooler-config, in vLLM's terms, old and new."""

    task: Literal["embed", "classify"] | None = None
    pooling_type: Literal["LAST", "MEAN", "CLS"] | None = None
    seq_pooling_type: Literal["LAST", "MEAN", "CLS"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    dimensions: Size | None = None
    enable_chunked_processing: Literal[False] = False


def read_pooling(
    folder: Path, raw: RawConfig, settings: Settings, hidden_size: int
) -> PoolingConfig | None:
    """Return how a folder's model pools, or None if it generates. `raw` is its config's keys."""
    flags = _read_flags(settings.pooler_config)
    try:
        if not (task := _choose_task(folder, raw, settings, flags)):
            return None
        pooling = _classifier(raw) if task == "classify" else _embedder(folder, raw)
    except UnsupportedError as error:
        raise SluiceError(f"{folder} asks for {error}, which Sluice does not support.") from error
    except (msgspec.MsgspecError, TypeError, ValueError) as error:
        raise SluiceError(f"{folder} does not say validly how to pool: {error}") from error
    pooling = _with_flags(pooling, flags)
    if settings.enable_return_routed_experts or settings.speech_model or settings.stages:
        raise SluiceError(
            "A pooling model generates nothing. Leave out --enable-return-routed-experts, "
            "--speech-model and --stages, or give --runner generate."
        )
    if (pooling.dimensions or 0) > (width := pooling.width(hidden_size)):
        raise SluiceError(f"{folder} has {width} dimensions, and not {pooling.dimensions}.")
    return pooling


def _read_flags(given: dict[str, Any]) -> PoolerFlags:
    try:
        return msgspec.convert(without_nulls(given), PoolerFlags, strict=False)
    except msgspec.ValidationError as error:
        raise SluiceError(
            f"--pooler-config is not valid: {error}. Sluice takes pooling_type (LAST, MEAN or "
            "CLS), use_activation, dimensions and task (embed or classify)."
        ) from error


def _choose_task(
    folder: Path, raw: RawConfig, settings: Settings, flags: PoolerFlags
) -> str | None:
    names = [str(name) for name in raw.get("architectures", [])]
    has_score = any(name.endswith("ForSequenceClassification") for name in names)
    asked = flags.task if settings.convert in ("auto", "none") else settings.convert
    if settings.runner == "generate":
        if asked or settings.pooler_config:
            raise SluiceError("--runner generate takes neither --convert nor --pooler-config.")
        if has_score:
            raise SluiceError(f"{folder} is for {names[0]}, which cannot generate text.")
        return None
    if asked or has_score:
        return asked or "classify"
    # A base model whose head is its embedding can generate, so that is not taken for a sign.
    is_headless = names and "For" not in names[0] and not raw.get("tie_word_embeddings")
    is_saved = any(module.kind == "Pooling" for module in _read_modules(folder))
    is_wanted = settings.runner == "pooling" or settings.pooler_config
    return "embed" if is_wanted or is_headless or is_saved else None


def _with_flags(pooling: PoolingConfig, flags: PoolerFlags) -> PoolingConfig:
    if kind := flags.pooling_type or flags.seq_pooling_type:
        pooling = replace(pooling, modes=(VLLM_MODES[kind],))
    if pooling.labels and (pooling.reads_every_token or flags.dimensions):
        raise SluiceError(
            "A classifier scores its last token. Leave pooling_type and dimensions out of "
            "--pooler-config."
        )
    older = (flags.activation, flags.softmax) if pooling.labels else (flags.normalize,)
    switches = (flags.use_activation, *older, pooling.use_activation)
    use_activation = next(switch for switch in switches if switch is not None)
    dimensions = flags.dimensions or pooling.dimensions
    return replace(pooling, use_activation=use_activation, dimensions=dimensions)


def _classifier(raw: RawConfig) -> PoolingConfig:
    """Read a model with a `score` head. Its activation is that of transformers' pipeline."""
    if raw.get("classifier_from_token"):
        raise UnsupportedError("a head made of tokens' logits (classifier_from_token)")
    named = convert("id2label", raw.get("id2label", {}), dict[str, str | int], "names by number")
    count, problem = read_int(raw, "num_labels", len(named) or 2), raw.get("problem_type")
    activation: PoolingActivation = "softmax"
    if problem == "regression":
        activation = "none"
    elif problem == "multi_label_classification" or count == 1:
        activation = "sigmoid"
    return PoolingConfig(
        labels=tuple(str(named.get(str(n), f"LABEL_{n}")) for n in range(count)),
        activation=activation,
        pad_token_id=convert("pad_token_id", raw.get("pad_token_id"), int | None, "a token id"),
    )


def _embedder(folder: Path, raw: RawConfig) -> PoolingConfig:
    sizes = raw.get("matryoshka_dimensions", [])
    allowed = convert("matryoshka_dimensions", sizes, tuple[Size, ...], "a list of sizes")
    pooling = PoolingConfig(allowed_dimensions=allowed)
    if not (modules := _read_modules(folder)):
        return pooling
    kinds = [module.kind for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UnsupportedError(f"the modules {', '.join(kinds)} ({MODULES})")
    if modules[0].path:
        raise UnsupportedError(f"a model in the subfolder {modules[0].path} ({MODULES})")
    if Path(modules[1].path).is_absolute() or ".." in Path(modules[1].path).parts:
        raise ValueError(f"{MODULES} names {modules[1].path}, which is outside the folder")
    saved = read_json(folder / modules[1].path / "config.json")
    modes = saved.get("pooling_mode") or [m for key, m in MODE_SWITCHES.items() if saved.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    pooling = replace(
        pooling,
        modes=convert("pooling_mode", modes, tuple[PoolingMode, ...], "a known mode"),
        pools_prompt=bool(saved.get("include_prompt", True)),
        use_activation="Normalize" in kinds,
    )
    return _with_inputs(folder, pooling)


def _with_inputs(folder: Path, pooling: PoolingConfig) -> PoolingConfig:
    """Add what sentence-transformers does to a text before the model, and to its vector's size."""
    reader, model, tokenizer = (
        without_nulls(read_json(folder / f"{name}.json", optional=True))
        for name in ("sentence_bert_config", "config_sentence_transformers", "tokenizer_config")
    )
    for key, value in reader.items():
        if value and key not in READ_KEYS and value != PLAIN_VALUES.get(key):
            raise UnsupportedError(f"{key} {value!r} (sentence_bert_config.json)")
    prompts = convert("prompts", model.get("prompts", {}), dict[str, str | None], "texts by name")
    if (default := model.get("default_prompt_name", "")) and default not in prompts:
        raise ValueError(f"default_prompt_name is {default!r}, which is not among its prompts")
    longest = reader.get("max_seq_length", tokenizer.get("model_max_length"))
    longest = convert(
        "max_seq_length", longest, Annotated[float, msgspec.Meta(ge=1)] | None, "a size"
    )
    return replace(
        pooling,
        prompts=tuple((name, text or "") for name, text in prompts.items()),
        default_prompt=default,
        dimensions=convert("truncate_dim", model.get("truncate_dim"), Size | None, "a size"),
        as_chat="message" in reader.get("modality_config", {}),
        max_tokens=int(longest) if longest and longest < 2**31 else None,  # none is saved as 1e30
    )


def _read_modules(folder: Path) -> list[SavedModule]:
    if not (folder / MODULES).exists():
        return []
    try:
        return msgspec.json.decode(read_text(folder / MODULES), type=list[SavedModule])
    except msgspec.MsgspecError as error:
        raise SluiceError(f"{folder / MODULES} is not a valid list of modules: {error}") from error
