"""The adapters that --lora-modules names."""

import msgspec

from sluice.shared.errors import SluiceError
from sluice.shared.setting_types import one_or_several

MAX_NAME_LENGTH = 256


class LoraModule(msgspec.Struct):
    """vLLM's JSON for one of them."""

    name: str
    path: str


def read_lora_modules(text: str | None) -> dict[str, str]:
    """Return the sources by name."""
    sources: dict[str, str] = {}
    for entry in one_or_several(text):
        name, _, source = entry.partition("=")
        if entry.lstrip().startswith("{"):
            try:
                name, source = msgspec.structs.astuple(msgspec.json.decode(entry, type=LoraModule))
            except msgspec.DecodeError as error:
                raise SluiceError(f"--lora-modules cannot have {entry!r}: {error}.") from error
        if not (source and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
            raise SluiceError(f"--lora-modules cannot have {entry!r}. Give NAME=PATH.")
        if name in sources:
            raise SluiceError(f"--lora-modules has the name {name!r} twice.")
        sources[name] = source
    return sources
