"""Fetching and checking the model once, before any service starts."""

import logging
from pathlib import Path

import huggingface_hub

from sluice.shared.errors import SluiceError
from sluice.shared.model.config import check_overrides, read_served_config
from sluice.shared.model.folder import find_folder, missing_weight_files
from sluice.shared.model.format_checks import check_widths, served_quantization
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)


def with_local_model(settings: Settings, *, weights: bool) -> Settings:
    """Return settings that name folders, so that every service reads the same files offline."""
    model, revision = settings.model, settings.revision
    if weights and not _is_here(model, revision, weights=True):
        # A model that cannot be served is refused before its weights are downloaded.
        _check(_fetch(model, revision, weights=False), settings)
    folder = _fetch(model, revision, weights=weights)
    _check(folder, settings)
    tokenizer = None
    if settings.tokenizer and settings.tokenizer != model:
        tokenizer = str(_fetch(settings.tokenizer, None, weights=False))
    names = settings.served_model_name or settings.model
    local = {"model": str(folder), "tokenizer": tokenizer, "served_model_name": names}
    return settings.model_copy(update=local)


def _check(folder: Path, settings: Settings) -> None:
    overrides = settings.hf_overrides
    check_overrides(folder, overrides)
    config = read_served_config(folder, settings)
    config.context_length(settings.max_model_len)
    if config.latent and settings.kv_cache_dtype != "auto":
        raise SluiceError(
            f"The latent cache of {config.model_type} has no FP8 form. Leave out --kv-cache-dtype."
        )
    check_widths(config, served_quantization(folder, settings), settings.tensor_parallel_size)


def _fetch(name: str, revision: str | None, *, weights: bool) -> Path:
    if Path(name).expanduser().exists():
        return find_folder(name)
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    if not _is_here(name, revision, weights=weights):
        if weights:
            log.info("Downloading the weights of %s", name)
        return find_folder(name, revision, weights=weights)
    disable_progress_bars()  # the hub's client draws them even when it has nothing to fetch
    try:
        return find_folder(name, revision, weights=weights)
    finally:
        enable_progress_bars()


def _is_here(name: str, revision: str | None, *, weights: bool) -> bool:
    """Whether `name` is a local path, or a hub model that has been downloaded in full."""
    if Path(name).expanduser().exists():
        return True
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except (ValueError, OSError):  # not a hub name; find_folder says so
        return False
    if not isinstance(config, str):
        return False
    return not weights or not missing_weight_files(Path(config).parent)
