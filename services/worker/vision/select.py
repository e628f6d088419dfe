"""Every vision tower, by the class of its config."""

from typing import Any

from sluice.services.worker.vision.gemma4 import Gemma4Embedder, Gemma4Tower
from sluice.services.worker.vision.qwen import QwenTower
from sluice.services.worker.vision.smolvlm import SmolVlmTower
from sluice.services.worker.vision.tower import Tower
from sluice.shared.vision.config import VisionConfig
from sluice.shared.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision
from sluice.shared.vision.qwen import QwenVision
from sluice.shared.vision.smolvlm import SmolVlmVision

TOWERS: dict[type[VisionConfig], type[Tower[Any]]] = {
    SmolVlmVision: SmolVlmTower,
    QwenVision: QwenTower,
    Gemma4Vision: Gemma4Tower,
    Gemma4UnifiedVision: Gemma4Embedder,
}
