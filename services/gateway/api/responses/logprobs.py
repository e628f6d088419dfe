"""Keeps the logprobs of a response's tokens, until it is known which belong to its message."""

from sluice.services.gateway.api.logprobs import LogprobWriter
from sluice.services.gateway.generation.deltas import OutputDelta, top_of
from sluice.services.gateway.generation.footprint import JSON_LOGPROB
from sluice.services.gateway.generation.output import loose_token_bytes
from sluice.services.gateway.http.lazy_json import encode
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.text.served_model import ServedModel

JSON_COPIES = 8  # at a response's end: in its item, in four events, and as they are sent and stored


class KeptLogprobs:
    """The logprobs of all the output so far."""

    def __init__(self, job: Job, model: ServedModel) -> None:
        as_ids = model.settings.return_tokens_as_token_ids
        self._writer = LogprobWriter(model.tokenizer.vocabulary, as_ids=as_ids)
        self._all = OutputDelta(0)
        as_json = JSON_LOGPROB * (1 + (job.top_logprobs or 0))
        self._token_bytes = loose_token_bytes(job) + JSON_COPIES * as_json

    def bytes_for(self, tokens: int) -> int:
        """The most memory that the logprobs of so many tokens take."""
        return tokens * self._token_bytes

    def add(self, delta: OutputDelta) -> None:
        self._all.tokens += delta.tokens
        self._all.logprobs += delta.logprobs
        self._all.top_logprobs += map(top_of, delta.top_logprobs)

    def json_at(self, positions: range) -> bytes:
        """These tokens' entries, shaped as chat's, without their array's brackets."""
        kept, part = self._all, slice(positions.start, positions.stop)
        some = OutputDelta(0, [], kept.tokens[part], kept.logprobs[part], kept.top_logprobs[part])
        return encode(self._writer.for_chat(some)).removeprefix(b'{"content":[').removesuffix(b"]}")
