"""Gathers a choice's sampling masks, routed experts and vector, and counts the bytes they hold."""

from sluice.services.gateway.generation.deltas import OutputDelta, RoutedExperts
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.shared.protocol.messages import Extras
from sluice.shared.replay import bitmap_words

MASK_OVERHEAD = 136  # an Extras, its float, and the head of its bytes


def extra_token_bytes(job: Job) -> int:
    """What a token's extras are expected to hold, until the reply is written."""
    masks = MASK_OVERHEAD + 4 * job.masks.usual_ids if job.masks else 0
    return masks + (job.routes.shape.nbytes if job.routes else 0)


class ChoiceExtras:
    """One choice's extras. Masks go out with their tokens, and the others with its end."""

    def __init__(self, job: Job, index: int) -> None:
        self._bitmap_bytes = 4 * bitmap_words(job.masks.vocab_size) if job.masks else 0
        self._routes = job.routes
        self._prompt = job.prompts[index // job.options.n]
        self._prefix, self._experts = b"", bytearray()
        self._is_pooled, self._vector = bool(job.vector_width), b""

    def add(self, pending: OutputDelta, each: list[Extras] | None, masks: int) -> int:
        """Take a delta's extras, with its first `masks` masks. Return those masks' bytes.

        A bitmap counts as the list that it will be written as.
        """
        size = 0
        for extras in each or ():
            self._vector = extras.vector
            if extras.prefix:
                assert isinstance(extras.prefix, bytes)
                self._prefix = extras.prefix
            if extras.experts:
                self._experts += extras.experts
                extras.experts = extras.prefix = b""
            if masks and (length := len(extras.mask)):
                masks -= 1
                if length == self._bitmap_bytes:
                    length = 4 * int.from_bytes(extras.mask).bit_count()
                size += MASK_OVERHEAD + length
                pending.masks.append(extras)
        pending.extra_bytes += size
        return size

    def vector(self) -> bytes:
        """Return the vector of a choice that has ended. With none there is no reply to give."""
        if self._is_pooled and not self._vector:
            problem = "The request was aborted, by an admin, a pause or a sleep. Send it again."
            raise ApiError(problem, status=503, code="aborted")
        return self._vector

    def routed_experts(self, tokens: int) -> RoutedExperts | None:
        """Return the experts of a choice that has ended with so many tokens, if it asked for them.

        One that was aborted before its first token has none.
        """
        if not (routes := self._routes) or not (tokens or self._prefix or self._experts):
            return None
        start, shape = routes.start_in(self._prompt), routes.shape
        count = max(len(self._prompt) + tokens - 1 - start, 0)
        own = count * shape.nbytes - len(self._prefix)
        if own > len(self._experts):
            raise ApiError(
                "A replica gave no routed experts. Every worker needs "
                "--enable-return-routed-experts, as the gateway has it.",
                status=500,
                code="generation_failed",
            )
        del self._experts[own:]  # of tokens after a stop string, or of max_tokens 0
        experts, self._experts = self._experts, bytearray()
        return RoutedExperts(shape, start, count, self._prefix, experts)
