"""Which Piper voices there are, and where their files lie. Only a voice in use is downloaded."""

import logging
from pathlib import Path

import huggingface_hub

from sluice.shared.errors import SluiceError
from sluice.shared.model.folder import download_error, read_json

log = logging.getLogger(__name__)

INDEX = "voices.json"
MAX_DOWNLOADED_VOICES = 32  # any caller can ask for a voice, so their disk needs a bound


class Catalog:
    """The Piper voices in a folder, or in a hub repository laid out like rhasspy/piper-voices."""

    def __init__(self, source: str, max_downloads: int = MAX_DOWNLOADED_VOICES) -> None:
        self._max_downloads = max_downloads
        self._source = source
        folder = Path(source).expanduser()
        self._is_folder = folder.is_dir()
        if self._is_folder:
            self._models = {
                path.stem: str(path)
                for path in sorted(folder.rglob("*.onnx"))
                if Path(f"{path}.json").is_file()
            }
        elif folder.exists() or folder.is_absolute() or source.startswith("."):
            raise SluiceError(
                f"--speech-model must be a folder or a hub name. {source} is neither."
            )
        else:
            self._models = self._read_index()
        if not self._models:
            raise SluiceError(f"{source} has no voice: no NAME.onnx with its NAME.onnx.json.")

    @property
    def names(self) -> list[str]:
        return sorted(self._models)

    def has_files(self, voice: str) -> bool:
        """Whether `fetch` would return without a download."""
        if self._is_folder or (model := self._models.get(voice)) is None:
            return True
        find = huggingface_hub.try_to_load_from_cache
        return all(isinstance(find(self._source, file), str) for file in (model, f"{model}.json"))

    def fetch(self, voice: str) -> tuple[Path, Path]:
        """Return the voice's model and its config."""
        if (model := self._models.get(voice)) is None:
            raise SluiceError(f"There is no voice {voice!r}.")
        if self._is_folder:
            return Path(model), Path(f"{model}.json")
        if (
            not self.has_files(voice)
            and sum(map(self.has_files, self._models)) >= self._max_downloads
        ):
            raise SluiceError(
                f"The voice {voice!r} is not on this server, which has downloaded its most, "
                f"{self._max_downloads}. Its operator can raise the speech stage's max_downloads."
            )
        return self._cached(model), self._cached(f"{model}.json")

    def _read_index(self) -> dict[str, str]:
        index = read_json(self._download(INDEX))
        try:
            return {
                name: file
                for name, voice in index.items()
                for file in voice["files"]
                if file.endswith(".onnx")
            }
        except (AttributeError, KeyError, TypeError) as error:
            raise SluiceError(f"The {INDEX} of {self._source} is not Piper's: {error!r}") from error

    def _cached(self, file: str) -> Path:
        found = huggingface_hub.try_to_load_from_cache(self._source, file)
        if isinstance(found, str):
            return Path(found)
        log.info("Downloading %s", file)
        return self._download(file)

    def _download(self, file: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self._source, file))
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            problem = f"Could not download {file} of {self._source}"
            advice = "or give --speech-model a folder of voices"
            raise download_error(problem, advice, error) from error
