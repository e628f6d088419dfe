"""The drafter of each method of --speculative-config, and the draft head that it may need."""

from pathlib import Path

from sluice.services.worker.drafters.eagle_checkpoint import EagleCheckpoint
from sluice.services.worker.drafters.head_passes import HeadDrafter, HeadGraphs
from sluice.services.worker.drafters.heads import DraftHead, EagleHead, MtpHead
from sluice.services.worker.drafters.lookup import NgramDrafter, SuffixDrafter
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.step.drafter import Drafter
from sluice.services.worker.step.graphs import Graphs
from sluice.shared.model.config import ModelConfig
from sluice.shared.model.draft_heads import MtpConfig, read_eagle_config, read_mtp_config
from sluice.shared.model.folder import find_folder
from sluice.shared.settings import Settings
from sluice.shared.speculation import Speculation

HeadSource = MtpConfig | EagleCheckpoint | None


def find_head(
    speculation: Speculation, folder: Path, config: ModelConfig, settings: Settings
) -> HeadSource:
    if speculation.method == "mtp":
        return read_mtp_config(folder, config, settings.hf_overrides)
    if speculation.method != "eagle3":
        return None
    is_dummy = settings.load_format == "dummy"
    own = find_folder(speculation.model, speculation.revision, weights=not is_dummy)
    return EagleCheckpoint(read_eagle_config(own, config), config.vocab_size, is_dummy)


def declare_head(source: HeadSource, model: DecoderModel, ranks: int) -> DraftHead | None:
    """Declare one rank's share of a head, among a model's parameters and in its blocks."""
    if source is None:
        return None
    params = model.scope.params
    adapters, params.lora = params.lora, None  # no adapter changes it
    head: DraftHead
    if isinstance(source, MtpConfig):
        head = MtpHead(model, source, ranks)
    else:
        head = EagleHead(model, source, ranks)
    params.lora = adapters
    return head


def select_drafter(graphs: Graphs, ranks: int) -> Drafter:
    speculation = graphs.ops.rows.bounds.speculation
    if not speculation.tokens:
        return Drafter()
    if isinstance(graphs, HeadGraphs):
        return HeadDrafter(graphs)
    if speculation.method == "suffix":
        return SuffixDrafter(graphs.ops, ranks)
    return NgramDrafter(graphs.ops)
