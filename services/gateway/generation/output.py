"""A request's output, between the router that fills it and the response that empties it."""

import copy
from array import array
from collections.abc import Callable, Sequence

from sluice.services.gateway.generation.deltas import Ending, OutputDelta, VersionSpan
from sluice.services.gateway.generation.extras import ChoiceExtras
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.wakeup import Wakeup
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.text.detokenizer import Detokenizer, StopMatcher
from sluice.shared.protocol.messages import Delta

# A stream whose client is this far behind on a choice is ended, which bounds its buffer.
MAX_UNSENT_TOKENS = 8192
LOOSE_BYTES = 8 * 2**20  # of a request's output that is not packed
MAX_BLOCK_TOKENS = 128
UNCHECKED_BYTES = 2**16  # of extras, that may arrive between two checks of the limit


def loose_token_bytes(job: Job) -> int:
    """What a token of output takes until it is packed."""
    return 200 + 130 * (job.top_logprobs or 0)


def tokens_a_block(job: Job) -> int:
    """How many tokens of a choice gather before they are packed."""
    return max(1, min(LOOSE_BYTES // (job.choices * loose_token_bytes(job)), MAX_BLOCK_TOKENS))


class JobOutput:
    """The choices of one request. It ends when all have finished, or when one fails."""

    def __init__(self, job: Job, token_bytes: Sequence[bytes], hold: Callable[[int], None]) -> None:
        """Make the choices. `hold` is told the bytes of output kept, and raises if too many."""
        self.changed = Wakeup()
        self.streamed = job.stream
        self.unaccepted = job.choices
        self.ended = False
        self.is_abandoned = False  # by its client
        self.error: ApiError | None = None
        self.weight_version = ""  # the last that was used
        self.on_end: Callable[[], None] | None = None
        self.on_tokens: Callable[[], None] | None = None  # if set, in place of `changed`
        self.unsent: dict[int, OutputDelta] = {}
        self.block_tokens = tokens_a_block(job)
        self.with_logprobs = job.top_logprobs is not None
        self.stops = StopMatcher(
            job.options.stop_strings, keep_match=job.options.include_stop_str_in_output
        )
        self.choices = [ChoiceOutput(self, at, job, token_bytes) for at in range(job.choices)]
        self._unfinished = job.choices
        self._hold = hold
        self._packed_bytes = 0  # in `unsent`
        self._kept_bytes = 0  # that have been taken, and that the reply still has
        self._mask_bytes = 0  # in `unsent`
        self._expert_bytes = 0  # of the output's tokens. The prompts' were claimed at the start
        self._unchecked_bytes = 0

    def take(self) -> list[OutputDelta]:
        """Return all that has arrived since the last call, one delta for each choice."""
        return [pending.unpacked() for pending in self.take_packed()]

    def take_packed(self) -> list[OutputDelta]:
        """Like `take`, but output that has been packed stays so."""
        unsent, self.unsent, self._mask_bytes = self.unsent, {}, 0
        if self._packed_bytes:
            self._kept_bytes += self._packed_bytes
            self._packed_bytes = 0
        return list(unsent.values())

    def pack(self, pending: OutputDelta) -> None:
        self._packed_bytes += pending.pack(with_logprobs=self.with_logprobs)
        self._check_held()

    def hold_extras(self, mask_bytes: int, expert_bytes: int) -> None:
        self._mask_bytes += mask_bytes
        self._expert_bytes += expert_bytes
        self._unchecked_bytes += mask_bytes + expert_bytes
        if self._unchecked_bytes > UNCHECKED_BYTES:
            self._unchecked_bytes = 0
            self._check_held()

    def written(self, kept_bytes: int) -> None:
        """Note that all that was taken has been sent, and how many bytes the reply keeps of it."""
        self._kept_bytes = kept_bytes
        self._check_held()

    def _check_held(self) -> None:
        if not self.ended:
            try:
                extras = self._mask_bytes + self._expert_bytes
                self._hold(self._packed_bytes + self._kept_bytes + extras)
            except ApiError as error:
                for choice in self.choices:
                    choice.fail(error.with_traceback(None))

    def end_one(self, error: ApiError | None) -> None:
        self._unfinished -= 1
        if not self.ended and (error or not self._unfinished):
            self.ended, self.error = True, error
            if self.on_end:
                self.on_end()
        self.changed.set()

    def close(self) -> None:
        """Break the cycles, so that the output is freed without waiting for a collection."""
        self.on_end, self.choices = None, []


class ChoiceOutput:
    """Turns one choice's tokens into text. It ends once: then `add` and `fail` do nothing.

    Tokens become text as they arrive, so a stop string frees its row however slow the client is.
    """

    def __init__(
        self, output: JobOutput, index: int, job: Job, token_bytes: Sequence[bytes]
    ) -> None:
        self.ended = False
        self.tokens = array("I")  # all so far, from which another attempt can go on
        self.finish: str | None = None
        self.error: ApiError | None = None
        self._output = output
        self._index = index
        self._options = job.options
        self._accepted = False
        self._detokenizer = Detokenizer(token_bytes)
        self._stops = copy.copy(output.stops) if index else output.stops  # sharing its tables
        self._has_stops = bool(job.options.stop)
        self._cached_tokens = 0
        self._characters = 0
        self._versions: list[VersionSpan] = []
        self._version: str | None = None  # of the last span
        self._is_vector = bool(job.vector_width)
        has_extras = job.masks or job.routes or job.vector_width
        self._extras = ChoiceExtras(job, index) if has_extras else None
        self._expert_bytes = job.routes.shape.nbytes if job.routes else 0  # of a token

    @property
    def delivered(self) -> int:
        return len(self.tokens)

    def accept(self) -> None:
        if not self._accepted:
            self._accepted = True
            self._output.unaccepted -= 1
            self._output.changed.set()

    def add(self, delta: Delta) -> None:
        if self.ended:
            return
        output = self._output
        if delta.tokens and delta.position != len(self.tokens):
            problem = f"Expected output token {len(self.tokens)}, but got {delta.position}."
            return self.fail(ApiError(problem, status=500, code="output_lost"))
        if (pending := output.unsent.get(self._index)) is None:
            pending = output.unsent[self._index] = OutputDelta(self._index)
        elif output.streamed and pending.packed_tokens + len(pending.tokens) >= MAX_UNSENT_TOKENS:
            problem = f"The client fell {MAX_UNSENT_TOKENS} tokens behind the stream."
            return self.fail(ApiError(problem, status=408, code="slow_reader"))
        if delta.tokens:
            output.weight_version = delta.weight_version
            if not delta.position:  # a later attempt knows nothing of the first one's hits
                self._cached_tokens = delta.cached_tokens
            pending.cached_tokens = self._cached_tokens
            if delta.prompt_scores and not pending.prompt_scores:
                pending.prompt_scores = delta.prompt_scores
            if self._options.max_tokens != 0:
                self._add_tokens(pending, delta)
            if self._extras:
                taken = len(self.tokens) - delta.position
                mask_bytes = self._extras.add(pending, delta.extras, taken)
                output.hold_extras(mask_bytes, taken * self._expert_bytes)
                if self.ended:
                    return
            if self._options.max_tokens == 0:
                return self._end(pending, "stop" if self._is_vector else "length", None)
            if len(pending.tokens) >= output.block_tokens:
                output.pack(pending)
                if self.ended:
                    return
        elif not output.weight_version:
            output.weight_version = delta.weight_version

        if self._stops.matched:
            self._end(pending, "stop", self._stops.matched)
        elif delta.finish is not None:
            self._finish(pending, delta)
        elif output.on_tokens:
            output.on_tokens()
        elif output.streamed:
            output.changed.set()

    def fail(self, error: ApiError) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            self._output.end_one(error)

    def _add_tokens(self, pending: OutputDelta, delta: Delta) -> None:
        tokens = self.tokens
        if delta.weight_version != self._version:
            self._version = delta.weight_version
            self._versions.append(VersionSpan(len(tokens), delta.weight_version))
        hidden = None  # a stop token keeps its id and its logprob, but is no part of the text
        if delta.finish == "stop" and not self._options.include_stop_str_in_output:
            hidden = len(delta.tokens) - 1
        for index, token in enumerate(delta.tokens):
            tokens.append(token)
            pending.tokens.append(token)
            pending.logprobs.append(delta.logprobs[index])
            pending.offsets.append(self._characters)
            if delta.top_logprobs:
                pending.top_logprobs.append(delta.top_logprobs[index])
            if index != hidden:
                text = self._detokenizer.add(token)
                self._characters += len(text)
                if not self._has_stops:
                    pending.texts.append(text)
                    continue
                may_stop = len(tokens) > self._options.min_tokens
                pending.texts.append(self._stops.add(text, may_stop=may_stop))
                if self._stops.matched:
                    break

    def _finish(self, pending: OutputDelta, delta: Delta) -> None:
        if delta.finish == "error":
            return self.fail(_failure(delta))
        pending.texts += [self._stops.add(self._detokenizer.flush()), self._stops.flush()]
        if self._stops.matched:
            self._end(pending, "stop", self._stops.matched)
        elif delta.finish == "stop" and delta.tokens:
            self._end(pending, "stop", delta.tokens[-1])
        else:
            self._end(pending, str(delta.finish), None)

    def _end(self, pending: OutputDelta, reason: str, matched: int | str | None) -> None:
        self.accept()  # a queued request can be aborted before it is accepted
        ending = Ending(reason, matched, self._versions, len(self.tokens))
        try:
            if self._extras:
                ending.experts = self._extras.routed_experts(ending.tokens)
                ending.vector = self._extras.vector()
        except ApiError as error:
            return self.fail(error.with_traceback(None))
        if ending.experts:
            pending.extra_bytes += ending.experts.tokens * self._expert_bytes
        self.ended, self.finish, pending.ending = True, reason, ending
        self._output.end_one(None)


def _failure(delta: Delta) -> ApiError:
    """The error for a choice that its replica failed. A dead end of its rules is the client's."""
    problem = delta.error or "The replica could not finish the request."
    if delta.code in ("invalid_grammar", "invalid_image", "no_token_allowed"):
        return ApiError(problem, code=delta.code)
    return ApiError(problem, status=500, code=delta.code or "generation_failed")
