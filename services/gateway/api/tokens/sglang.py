"""POST /generate: SGLang's native route."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.logprobs import Scored, scored, scored_prompt
from sluice.services.gateway.generation.context import context_of
from sluice.services.gateway.generation.deltas import Ending, OutputDelta, VersionSpan
from sluice.services.gateway.generation.reply import PromptDetails, Reply, Usage
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.lazy_json import GrowingArray, array_parts, lazy_array, parts_of
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import split_prompts
from sluice.services.gateway.inputs.options import (
    Name,
    NonNegativeInt,
    Options,
    SchemaField,
    StructuredOutputs,
    TopCount,
)
from sluice.services.gateway.inputs.unsupported import Generating
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import Scores

SglangLogprob = tuple[float | None, int, str | None]  # a logprob, its token, and the token's text
INLINE_BYTES = 2**19  # of the output so far. Past this, a stream's chunks are made in a thread


class SglangSampling(Options, kw_only=True):
    """The sampling parameters, under SGLang's names."""

    max_tokens: NonNegativeInt | None = field(default=128, name="max_new_tokens")
    min_tokens: NonNegativeInt = field(default=0, name="min_new_tokens")
    seed: int | None = field(default=None, name="sampling_seed")
    include_stop_str_in_output: bool = field(default=False, name="no_stop_trim")
    prompt_logprobs: None = None  # logprob_start_len asks for them
    json_schema: SchemaField | None = None
    regex: str | None = None
    ebnf: str | None = None

    def constraints(self) -> dict[str, StructuredOutputs | None]:
        return super().constraints() | {
            "json_schema": StructuredOutputs(json=self.json_schema),
            "regex": StructuredOutputs(regex=self.regex),
            "ebnf": StructuredOutputs(grammar=self.ebnf),
        }


class SglangBody(Generating, kw_only=True):
    """Give `input_ids` or `text`. A list of either, or an `n` above 1, gets a list of replies."""

    input_ids: list[int | list[int]] | None = None
    text: str | list[str] | None = None
    sampling_params: SglangSampling = field(default_factory=SglangSampling)
    rid: Name | list[Name] = ""
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: TopCount = 0
    return_text_in_logprobs: bool = False
    cache_salt: Name = ""
    stream: bool = False


class SglangFinishReason(Struct, omit_defaults=True):
    """Why the output ended."""

    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    length: int | None = None
    message: str | None = None


class MetaInfo(Struct, kw_only=True):
    """A generation's token counts, weight versions and logprobs."""

    id: str
    finish_reason: SglangFinishReason | None = None
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int
    weight_version: str = ""
    weight_versions: list[VersionSpan] | UnsetType = UNSET
    input_token_logprobs: list[SglangLogprob] | UnsetType = UNSET
    input_top_logprobs: list[list[SglangLogprob] | None] | UnsetType = UNSET
    output_token_logprobs: list[SglangLogprob] | UnsetType = UNSET
    output_top_logprobs: list[list[SglangLogprob]] | UnsetType = UNSET


class SglangGeneration(Struct):
    """One choice's reply. As in SGLang, each chunk of a stream holds all the output so far."""

    index: int
    text: str
    output_ids: list[int]
    meta_info: MetaInfo


async def sglang_generate(submitter: Submitter, request: Request) -> Response:
    """Continue token ids or text, with SGLang's fields. Logprobs are taken after temperature."""
    body, model = await read_body(request, SglangBody), submitter.model
    context = context_of(request)
    if (body.input_ids is None) == (body.text is None):
        raise ApiError("Give either input_ids or text.", "input_ids")
    source = "text" if body.input_ids is None else "input_ids"
    given = getattr(body, source)
    prompts = await model.prompts_of(split_prompts(given, source), source, caller=context.tenant)
    names = [body.rid] * len(prompts) if isinstance(body.rid, str) else body.rid
    if len(names) != len(prompts):
        raise ApiError("rid must be one string, or a list with one for each prompt.", "rid")
    top_logprobs = body.top_logprobs_num if body.return_logprob else None
    job = Job(
        options=body.sampling_params,
        prompts=prompts,
        prompt_field=source,
        stream=body.stream,
        top_logprobs=top_logprobs,
        prompt_top_logprobs=top_logprobs if body.logprob_start_len >= 0 else None,
        grammar=await model.grammars.for_options(
            body.sampling_params, context.disconnected, context.tenant
        ),
        logprobs_mode="temperature_logprobs",
        model_defaults=False,
        cache_salt=body.cache_salt,
        names=names,
    )
    listed = job.choices > 1 or (isinstance(given, list) and not isinstance(given[0], int))
    return await submitter.respond(
        context, PreparedRequest(job, SglangReply(job, model, body, listed))
    )


class SglangReply(Reply):
    """Writes output in SGLang's shape, with a reply of its own for each choice."""

    repeats_scores = repeats_output = True

    def __init__(self, job: Job, model: ServedModel, body: SglangBody, listed: bool) -> None:
        super().__init__(job, model, "generate")
        self._body = body
        self._listed = listed
        self._so_far: dict[int, SglangGeneration] = {}
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0

    def whole(self, deltas: list[OutputDelta]) -> Iterator[bytes]:
        replies = (parts_of(self._extended(delta.unpacked())) for delta in deltas)
        return array_parts(replies) if self._listed else next(replies)

    def is_long(self, deltas: Iterable[OutputDelta]) -> bool:
        return self.kept_bytes > INLINE_BYTES or super().is_long(deltas)

    def usage(self) -> Usage | None:
        """The tokens written so far. The prompt counts for each choice, as each states it."""
        prompt, output, cached = self._prompt_tokens, self._output_tokens, self._cached_tokens
        return Usage(prompt, output, prompt + output, PromptDetails(cached)) if prompt else None

    def _chunk(self, delta: OutputDelta) -> bytes:
        return self._encode(self._extended(delta))

    def _extended(self, delta: OutputDelta) -> SglangGeneration:
        reply = self._so_far.pop(delta.index, None) or self._begin(delta)
        meta, text = reply.meta_info, "".join(delta.texts)
        reply.text += text
        self.kept_bytes += len(text)
        reply.output_ids = self._array(delta.tokens, reply.output_ids)
        self._output_tokens += len(delta.tokens)
        meta.completion_tokens += len(delta.tokens)
        meta.weight_version = self.weight_version
        if self._body.return_logprob:
            entries = map(self._entry, delta.tokens, delta.logprobs)
            meta.output_token_logprobs = self._array(entries, meta.output_token_logprobs)
            if self._job.top_logprobs:
                tops = map(self._top_entries, scored(delta.tokens, delta))
                meta.output_top_logprobs = self._array(tops, meta.output_top_logprobs)
        if delta.ending is None:
            self._so_far[delta.index] = reply
        else:
            meta.finish_reason = _finish_reason(delta.ending, meta.completion_tokens)
            meta.weight_versions = spans = delta.ending.closed_spans()
            meta.weight_version = spans[-1].version if spans else self.weight_version
        return reply

    def _array(self, items: Iterable[Any], so_far: Any = None) -> Any:
        """A field's value, with `items` after those that earlier chunks had."""
        if not self._job.stream:
            return lazy_array(items)
        array = so_far or GrowingArray()
        before = array.size
        array.extend(items)
        self.kept_bytes += array.size - before
        return array

    def _begin(self, delta: OutputDelta) -> SglangGeneration:
        body, prompt, names = self._body, self._prompt_of(delta), self._job.names
        name = (names and names[delta.index // self._job.options.n]) or self.id
        meta = MetaInfo(id=name, prompt_tokens=len(prompt), cached_tokens=delta.cached_tokens)
        self._prompt_tokens += meta.prompt_tokens
        self._cached_tokens += meta.cached_tokens
        if body.return_logprob:
            meta.input_token_logprobs = []
            if scores := self._scores_of(delta):
                self._add_prompt_scores(meta, prompt, scores)
        return SglangGeneration(delta.index, "", [], meta)

    def _add_prompt_scores(self, meta: MetaInfo, prompt: list[int], scores: Scores) -> None:
        start = self._body.logprob_start_len
        entries = map(self._entry, prompt, chain([None], scores.logprobs))
        meta.input_token_logprobs = self._array(islice(entries, start, None))
        if self._body.top_logprobs_num:
            tops = chain([None], map(self._top_entries, scored_prompt(prompt, scores)))
            meta.input_top_logprobs = self._array(islice(tops, start, None))

    def _top_entries(self, position: Scored) -> list[SglangLogprob]:
        return [self._entry(*other) for other in position[2]]

    def _entry(self, token: int, logprob: float | None) -> SglangLogprob:
        label = self._model.tokenizer.vocabulary.label
        return logprob, token, label(token) if self._body.return_text_in_logprobs else None


def _finish_reason(ending: Ending, tokens: int) -> SglangFinishReason:
    if ending.reason == "stop":
        return SglangFinishReason("stop", matched=ending.matched)
    if ending.reason == "length":
        return SglangFinishReason("length", length=tokens)
    return SglangFinishReason("abort", message="Aborted")
