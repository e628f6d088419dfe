"""What a request asks for, in one form, whichever route it came by."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.inputs.replay import WantedMasks, WantedRoutes
from sluice.shared.protocol.attachments import Attachment
from sluice.shared.protocol.messages import LogprobsMode


class NamedAdapter(NamedTuple):
    """A LoRA adapter, as it was when a request named it."""

    name: str
    digest: str
    source: str


@dataclass(kw_only=True)
class Job:
    """The prompts and options of one request. Choice `index` continues prompt `index // n`."""

    options: Options
    prompts: list[list[int]]
    prompt_field: str  # the field that they came from, for errors
    stream: bool
    top_logprobs: int | None  # of the best tokens, at each position. None asks for no logprobs
    prompt_top_logprobs: int | None  # the same for the prompt
    grammar: str | None = None
    logprobs_mode: LogprobsMode | None = None  # None is the server's
    model_defaults: bool = True  # whether generation_config.json fills in what is left out
    may_fill_context: bool = False  # whether a max_tokens past the context is cut to fit
    token_bytes: list[bytes] | None = None  # replaces the table that skip_special_tokens picks
    cache_salt: str = ""
    priority: int = 0
    names: list[str] | None = None  # the client's own name for each prompt, to abort it by
    # Where a chat's prompt leaves the reasoning. Of any other prompt, its tokens tell.
    thinking: Literal["open", "possible", "over"] | None = None
    masks: WantedMasks | None = None
    routes: WantedRoutes | None = None
    vector_width: int = 0  # above 0, it asks a pooling model for each prompt's vector
    # One for all prompts, or one for each. None is the base model.
    adapters: list[NamedAdapter | None] = field(default_factory=lambda: [None])
    # The images of each prompt, if any has one, and their bytes by digest.
    attachments: list[tuple[Attachment, ...]] = field(default_factory=list)
    contents: dict[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if ids := self.options.logprob_token_ids:
            if self.top_logprobs is None:
                problem = "logprob_token_ids needs the request to ask for logprobs."
                raise ApiError(problem, "logprob_token_ids")
            self.top_logprobs = 1 + len(ids)  # they follow the drawn token, in place of the best

    def model_name(self, base: str) -> str:
        """The name that its reply gives the model."""
        return self.adapters[0].name if self.adapters[0] else base

    def attachments_of(self, prompt: int) -> tuple[Attachment, ...]:
        images = self.attachments[prompt] if self.attachments else ()
        adapter = self.adapters[prompt % len(self.adapters)]
        return (Attachment("adapter", adapter.digest), *images) if adapter else images

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.options.n
