"""Reads an EAGLE-3 head from its folder, as SpecForge, ModelOpt or speculators saves it."""

import numpy as np
import safetensors

from sluice.services.worker.weights.checkpoint import read_checkpoint
from sluice.services.worker.weights.load import TensorReader, name_some
from sluice.services.worker.weights.parameters import KV_SCALES, Parameters
from sluice.shared.errors import SluiceError
from sluice.shared.model.draft_heads import EagleConfig

EAGLE = "eagle"  # its tensors are among the model's, under this name
OFFSETS = "d2t"  # each column of its logits, plus this, is a token
UNREAD = (OFFSETS, "t2d", "inv_freq")


class EagleCheckpoint:
    """An EAGLE-3 head's config, its vocabulary, and a reader of its weights."""

    def __init__(self, config: EagleConfig, vocab_size: int, is_dummy: bool) -> None:
        self.config = config
        stored = {} if is_dummy else self._tensors()
        self.has_embedding = f"{EAGLE}.embed_tokens.weight" in stored
        count, offsets = config.model.vocab_size, None if is_dummy else self._offsets()
        self.shares_head = count == vocab_size and f"{EAGLE}.lm_head.weight" not in stored
        if offsets is None and (is_dummy or count == vocab_size):
            offsets = np.zeros(count, np.int64)
        if offsets is None or offsets.shape != (count,) or offsets.dtype.kind not in "iu":
            raise SluiceError(f"The head in {config.folder} needs a {OFFSETS} of {count} integers.")
        self.token_ids = np.arange(count) + offsets.astype(np.int64)
        if not 0 <= self.token_ids.min() <= self.token_ids.max() < vocab_size:
            raise SluiceError(f"The head in {config.folder} has tokens that the model has not.")

    def reader(self, params: Parameters) -> TensorReader:
        """Open the weights, and refuse them unless they are exactly the declared ones."""
        folder, tensors = self.config.folder, self._tensors()
        shapes = {name: own.shape for name, own in params.named.items() if name.startswith(EAGLE)}
        tensors |= {name: np.ones(1, np.float32) for name in shapes if name.endswith(KV_SCALES)}
        if missing := shapes.keys() - tensors.keys():
            raise SluiceError(f"The head in {folder} lacks {_stored(missing)}.")
        if stray := tensors.keys() - shapes.keys():
            raise SluiceError(
                f"The head in {folder} has {_stored(stray)}, which Sluice cannot run."
            )
        for name, shape in shapes.items():
            if tensors[name].shape != shape:
                raise SluiceError(
                    f"{_stored({name})} in {folder} has the shape {tensors[name].shape}; "
                    f"its config.json and the model's imply {shape}."
                )
        return tensors.__getitem__

    def _tensors(self) -> dict[str, np.ndarray]:
        stored = read_checkpoint(self.config.folder, lambda name: not name.endswith(UNREAD))
        return {
            f"{EAGLE}.{name.removeprefix('model.').replace('midlayer.', 'layers.0.')}": values
            for name, values in stored.items()
        }

    def _offsets(self) -> np.ndarray | None:
        for path in sorted(self.config.folder.glob("*.safetensors")):
            with safetensors.safe_open(path, "numpy") as file:
                for name in {OFFSETS, f"model.{OFFSETS}"}.intersection(file.keys()):
                    return file.get_tensor(name)
        return None


def _stored(names: set[str]) -> str:
    return name_some(names).removeprefix(f"{EAGLE}.")
