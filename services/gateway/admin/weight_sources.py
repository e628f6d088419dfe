"""Checks the checkpoint that a weight update names against --allowed-weight-sources."""

import fnmatch
from pathlib import Path

from sluice.services.gateway.http.errors import ApiError
from sluice.shared.protocol.control import PUSH
from sluice.shared.settings import split_list


def allowed_source(name: str, allowed: str | None, param: str) -> str:
    """Return what the workers should load: a hub name, or a folder with its links followed."""
    if name.startswith(PUSH):
        raise ApiError(f"{name!r} cannot name a checkpoint. For a folder, write ./{name}.", param)
    rules = [rule for rule in split_list(allowed) if rule != "push"]  # which is no hub name
    try:
        if _is_folder(name):
            folder = Path(name).expanduser().resolve()
            roots = (Path(rule).expanduser().resolve() for rule in rules if _is_folder(rule))
            name, is_allowed = str(folder), any(folder.is_relative_to(root) for root in roots)
        else:
            is_allowed = any(fnmatch.fnmatchcase(name, rule) for rule in rules)
    except (OSError, RuntimeError, ValueError) as error:
        raise ApiError(f"{name!r} cannot name a checkpoint: {error}", param) from error
    if allowed and not is_allowed:
        problem = f"{name} is not among the --allowed-weight-sources."
        raise ApiError(problem, param, status=403, code="forbidden")
    return name


def _is_folder(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or ".." in name or Path(name).exists()
