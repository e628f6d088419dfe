"""What Sluice does with vLLM's variables: it takes two, refuses a few, and names the rest."""

import os
from pathlib import Path

from sluice.services.cli.environment import SERVICE_LINK
from sluice.shared.errors import SluiceError

ADOPTED = {"VLLM_API_KEY": "SLUICE_API_KEY", "VLLM_BATCH_INVARIANT": "SLUICE_DETERMINISTIC"}
FROM_ELSEWHERE = "Download the model, and give its folder as MODEL."
# These choose the model that a name means, so they do not matter for a folder.
MODEL_SOURCES = ("VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH")
REFUSED = dict.fromkeys(MODEL_SOURCES, FROM_ELSEWHERE) | {
    "VLLM_PLUGINS": "It loads no plugin: do that work in a client or a proxy.",
    "VLLM_SYSTEM_START_DATE": "Put the date into a --chat-template.",
    "VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": "Give a --chat-template that places them so.",
}


def adopt_variables() -> None:
    """Take the variables without which a server would come up open, or give other tokens."""
    for theirs, ours in ADOPTED.items():
        if (value := os.environ.get(theirs)) and not os.environ.get(ours):
            os.environ[ours] = value


def check_other_variables(model: str) -> list[str]:
    """Refuse a variable that would change results. Return a note that names the others."""
    for name, advice in REFUSED.items():
        is_set = os.environ.get(name, "").lower() not in ("", "0", "false")
        if is_set and not (name in MODEL_SOURCES and Path(model).expanduser().is_dir()):
            raise SluiceError(f"Sluice does not follow {name}, so unset it. {advice}")
    names = [name for name in sorted(os.environ) if name.startswith("VLLM_")]
    unread = [name for name in names if name not in ADOPTED and not SERVICE_LINK.search(name)]
    return [f"These variables of vLLM's have no effect: {', '.join(unread)}."] if unread else []
