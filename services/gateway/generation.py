"""One request's output, between the router that fills it and the response that empties it."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from sluice.services.gateway.detokenizer import Detokenizer, StopMatcher
from sluice.services.gateway.errors import ApiError
from sluice.shared.messages import Delta, TopLogprobs

# A stream whose client is this far behind is ended, which bounds its buffer.
MAX_UNSENT_TOKENS = 8192


class VersionSpan(Struct):
    """The weights that made the output's tokens from `start` up to the next span."""

    start: int
    version: str


class Piece(Struct):
    """A run of output. All lists but the first have one item a token."""

    texts: list[str] = []  # to be joined
    tokens: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[TopLogprobs] = []  # empty if the request asked for none
    offsets: list[int] = []  # where each token starts in the whole output's text


class Generation:
    """Ends exactly once: after that, `add` and `fail` do nothing.

    Tokens become text as they arrive, so a stop string frees its row however slow the client is.
    """

    def __init__(self, token_bytes: Sequence[bytes], stops: Sequence[str], streamed: bool) -> None:
        self.changed = asyncio.Event()
        self.accepted = False
        self.ended = False  # with either a finish or an error
        self.finish: str | None = None
        self.error: ApiError | None = None
        self.output_tokens = 0
        self.cached_tokens = 0
        self.weight_version = ""  # the last that was used
        self.weight_versions: list[VersionSpan] = []
        self._streamed = streamed
        self._detokenizer = Detokenizer(token_bytes)
        self._stops = StopMatcher(stops)
        self._characters = 0
        self._unsent = Piece()

    def accept(self) -> None:
        self.accepted = True
        self.changed.set()

    def add(self, delta: Delta) -> None:
        if self.ended:
            return
        if delta.tokens and delta.position != self.output_tokens:
            problem = f"Expected output token {self.output_tokens}, but got {delta.position}."
            return self.fail(ApiError(problem, status=500, code="output_lost"))
        if self._streamed and len(self._unsent.tokens) >= MAX_UNSENT_TOKENS:
            problem = f"The client fell {MAX_UNSENT_TOKENS} tokens behind the stream."
            return self.fail(ApiError(problem, status=408, code="slow_reader"))
        if delta.tokens:
            self._add_tokens(delta)
        elif not self.output_tokens:
            self.weight_version = delta.weight_version
        if self._stops.matched:
            self._end("stop")
        elif delta.finish == "error":
            problem = delta.error or "The replica could not finish the request."
            self.fail(ApiError(problem, status=500, code="generation_failed"))
        elif delta.finish is not None:
            self._unsent.texts.append(self._held_text())
            self._end("stop" if self._stops.matched else delta.finish)
        elif self._streamed:
            self.changed.set()

    def fail(self, error: ApiError) -> None:
        if not self.ended:
            self.error = error
            self._end(None)

    def take(self) -> Piece:
        """Return all that has arrived since the last call."""
        piece, self._unsent = self._unsent, Piece()
        return piece

    def _add_tokens(self, delta: Delta) -> None:
        piece = self._unsent
        self.cached_tokens = delta.cached_tokens
        if delta.weight_version != self.weight_version or not self.weight_versions:
            self.weight_version = delta.weight_version
            self.weight_versions.append(VersionSpan(self.output_tokens, delta.weight_version))
        # A stop token keeps its id and its logprob, but is no part of the text.
        stop_token_index = len(delta.tokens) - 1 if delta.finish == "stop" else None
        for index, token in enumerate(delta.tokens):
            self.output_tokens += 1
            piece.tokens.append(token)
            piece.logprobs.append(delta.logprobs[index])
            piece.offsets.append(self._characters)
            if delta.top_logprobs:
                piece.top_logprobs.append(delta.top_logprobs[index])
            if index != stop_token_index:
                text = self._detokenizer.add(token)
                self._characters += len(text)
                piece.texts.append(self._stops.add(text))
                if self._stops.matched:
                    break

    def _held_text(self) -> str:
        return self._stops.add(self._detokenizer.flush()) + self._stops.flush()

    def _end(self, finish: str | None) -> None:
        self.ended = True
        self.finish = finish
        self.changed.set()
