"""The server's sampling defaults, from --generation-config and --override-generation-config."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from sluice.services.gateway.inputs.sampling import Defaults, SamplingRules, read_defaults
from sluice.services.gateway.inputs.unsupported import Generating
from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import read_eos_ids
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

KEYS = [key for key in Defaults.__struct_fields__ if key not in Generating.__struct_fields__]
EOS = "eos_token_id"


def sampling_rules(
    settings: Settings, folder: Path, vocab_size: int, token_eos_ids: set[int]
) -> SamplingRules:
    """As in vLLM, a `max_new_tokens` that the operator gave is a cap, and the model's a default."""
    overrides = {k: v for k, v in settings.override_generation_config.items() if k != EOS}
    defaults = _overridden(_read_source(settings.generation_config, folder), overrides)
    is_cap = "max_new_tokens" in overrides or settings.generation_config != "auto"
    eos_ids = read_eos_ids(folder) | _given_eos_ids(settings) | token_eos_ids
    return SamplingRules(
        vocab_size,
        eos_ids,
        defaults,
        settings.logprobs_mode,
        seed=settings.seed,
        most_tokens=defaults.max_new_tokens if is_cap else None,
    )


def _read_source(source: str, model_folder: Path) -> Defaults:
    if source in ("auto", "none"):
        return read_defaults(model_folder) if source == "auto" else Defaults()
    if not (Path(source).expanduser() / "generation_config.json").is_file():
        raise SluiceError(
            f"--generation-config cannot be {source!r}. Give auto, none, or a folder that holds a "
            "generation_config.json."
        )
    return read_defaults(Path(source).expanduser())


def _overridden(defaults: Defaults, overrides: dict[str, Any]) -> Defaults:
    if not overrides:
        return defaults
    if unknown := [key for key in overrides if key not in KEYS]:
        raise SluiceError(
            f"--override-generation-config sets {unknown[0]}, which Sluice does not apply. "
            f"It takes {', '.join(KEYS)} and {EOS}."
        )
    values = {key: getattr(defaults, key) for key in KEYS if key != "do_sample"}
    if defaults.do_sample is False and overrides.get("do_sample"):
        values["temperature"] = None  # its 0 came from the file's do_sample
    log.info("Sampling defaults from --override-generation-config: %s", overrides)
    try:
        return msgspec.convert(values | overrides, Defaults, strict=False)
    except msgspec.ValidationError as error:
        raise SluiceError(f"--override-generation-config is not valid: {error}.") from error


def _given_eos_ids(settings: Settings) -> set[int]:
    """Return the EOS ids in the flags. They join the model's own, with which grammars end."""
    given = settings.override_generation_config.get(EOS, settings.hf_overrides.get(EOS))
    try:
        ids = msgspec.convert(given, int | set[int] | None)
    except msgspec.ValidationError as error:
        raise SluiceError(f"The {EOS} that a flag overrides is not valid: {error}.") from error
    return {ids} if isinstance(ids, int) else ids or set()
