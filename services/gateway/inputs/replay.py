"""What a request asks for so that a trainer can replay it: sampling masks and routed experts."""

from dataclasses import dataclass

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.options import GREEDY_BELOW, Options
from sluice.shared.replay import RouteShape

LAST_POSITION = -1  # as a start: only the experts that each output token was drawn from


@dataclass(frozen=True)
class WantedMasks:
    """How many ids each of a request's sampling masks can have, as far as its fields tell."""

    vocab_size: int
    most_ids: int
    usual_ids: int  # the most, or 1 where the size follows the logits

    @classmethod
    def of(cls, options: Options, vocab_size: int, *, has_grammar: bool) -> "WantedMasks":
        """Size the masks of a route on which the model's sampling defaults do not apply."""
        if options.temperature is not None and options.temperature < GREEDY_BELOW:
            return cls(vocab_size, 1, 1)
        counts = max(options.top_k or 0, 0), len(options.allowed_token_ids or ()), vocab_size
        most = min(filter(None, counts))
        is_narrowed = (options.top_p or 1) < 1 or options.min_p or has_grammar
        return cls(vocab_size, most, 1 if is_narrowed else most)


@dataclass(frozen=True)
class WantedRoutes:
    """The routed experts that a request asks for: of every token but its last, from `start` on."""

    shape: RouteShape
    start: int
    field: str  # that gives the start, for errors

    def start_in(self, prompt: list[int]) -> int:
        if self.start > len(prompt):
            problem = f"{self.field} is {self.start}, past the prompt's {len(prompt)} tokens."
            raise ApiError(problem, self.field)
        return len(prompt) - 1 if self.start == LAST_POSITION else self.start

    def prompt_bytes(self, prompt: list[int]) -> int:
        return (len(prompt) - self.start_in(prompt)) * self.shape.nbytes


def vllm_routes(shape: RouteShape | None, start: int) -> WantedRoutes | None:
    """As in vLLM, a server that keeps routed experts returns them unasked."""
    return shape and WantedRoutes(shape, start, "routed_experts_prompt_start")
