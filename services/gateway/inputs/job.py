"""What a request asks for, in one form, whichever route it came by."""

from dataclasses import dataclass

from sluice.services.gateway.inputs.options import Options
from sluice.shared.protocol.messages import LogprobsMode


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
    token_bytes: list[bytes] | None = None  # replaces the table that skip_special_tokens picks
    cache_salt: str = ""
    priority: int = 0
    names: list[str] | None = None  # the client's own name for each prompt, to abort it by

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.options.n
