"""POST /generate: SGLang's native route."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.bodies import split_prompts
from sluice.services.gateway.dispatch import Dispatcher
from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.generation import Ending, Piece, VersionSpan
from sluice.services.gateway.job import Job
from sluice.services.gateway.logprobs import scored
from sluice.services.gateway.model import ServedModel
from sluice.services.gateway.options import (
    Count,
    Name,
    Options,
    Schema,
    StructuredOutputs,
    TopCount,
)
from sluice.services.gateway.reading import read_body
from sluice.services.gateway.replies import PromptDetails, Reply, Usage
from sluice.services.gateway.unsupported import Generating
from sluice.shared.messages import Scores

Entry = tuple[float | None, int, str | None]  # a logprob, its token, and the token's text


class SglangSampling(Options, kw_only=True):
    max_tokens: Count | None = field(default=128, name="max_new_tokens")
    min_tokens: Count = field(default=0, name="min_new_tokens")
    seed: int | None = field(default=None, name="sampling_seed")
    include_stop_str_in_output: bool = field(default=False, name="no_stop_trim")
    prompt_logprobs: None = None  # logprob_start_len asks for them
    json_schema: Schema | None = None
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


class FinishReason(Struct, omit_defaults=True):
    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    length: int | None = None
    message: str | None = None


class MetaInfo(Struct, kw_only=True):
    id: str
    finish_reason: FinishReason | None = None
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int
    weight_version: str = ""
    weight_versions: list[VersionSpan] | UnsetType = UNSET
    input_token_logprobs: list[Entry] | UnsetType = UNSET
    input_top_logprobs: list[list[Entry] | None] | UnsetType = UNSET
    output_token_logprobs: list[Entry] | UnsetType = UNSET
    output_top_logprobs: list[list[Entry]] | UnsetType = UNSET


class SglangGeneration(Struct):
    """As in SGLang, each chunk of a stream holds all the output so far."""

    index: int
    text: str
    output_ids: list[int]
    meta_info: MetaInfo


async def sglang_generate(dispatcher: Dispatcher, request: Request) -> Response:
    """Continue token ids or text, with SGLang's fields. Logprobs are taken after temperature."""
    body, model = await read_body(request, SglangBody), dispatcher.model
    if (body.input_ids is None) == (body.text is None):
        raise ApiError("Give either input_ids or text.", "input_ids")
    source = "text" if body.input_ids is None else "input_ids"
    given = getattr(body, source)
    prompts = await model.prompts_of(split_prompts(given, source), source)
    names = [body.rid] * len(prompts) if isinstance(body.rid, str) else body.rid
    if len(names) != len(prompts):
        raise ApiError("rid must be one string, or a list with one for each prompt.", "rid")
    alternatives = body.top_logprobs_num if body.return_logprob else None
    job = Job(
        options=body.sampling_params,
        prompts=prompts,
        prompt_field=source,
        stream=body.stream,
        alternatives=alternatives,
        prompt_alternatives=alternatives if body.logprob_start_len >= 0 else None,
        grammar=await model.grammars.for_options(body.sampling_params),
        logprobs_mode="temperature_logprobs",
        model_defaults=False,
        cache_salt=body.cache_salt,
        names=names,
    )
    listed = job.choices > 1 or (isinstance(given, list) and not isinstance(given[0], int))
    return await dispatcher.start(request, job, SglangReply(job, model, body, listed))


class SglangReply(Reply):
    def __init__(self, job: Job, model: ServedModel, body: SglangBody, listed: bool) -> None:
        super().__init__(job, model, "generate")
        self._body = body
        self._listed = listed
        self._so_far: dict[int, SglangGeneration] = {}
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0

    def whole(self, pieces: list[Piece]) -> bytes:
        replies = [self._chunk(piece) for piece in pieces]
        return encode([Raw(reply) for reply in replies]) if self._listed else replies[0]

    def usage(self) -> Usage | None:
        """Each choice is a reply of its own here, and states its prompt."""
        prompt, output, cached = self._prompt_tokens, self._output_tokens, self._cached_tokens
        return Usage(prompt, output, prompt + output, PromptDetails(cached)) if prompt else None

    def _chunk(self, piece: Piece) -> bytes:
        reply = self._so_far.pop(piece.index, None) or self._begin(piece)
        reply.text += "".join(piece.texts)
        reply.output_ids += piece.tokens
        self._output_tokens += len(piece.tokens)
        meta = reply.meta_info
        meta.completion_tokens, meta.weight_version = len(reply.output_ids), self.weight_version
        for token, logprob, best in scored(piece.tokens, piece):
            if meta.output_token_logprobs is not UNSET:
                meta.output_token_logprobs.append(self._entry(token, logprob))
            if meta.output_top_logprobs is not UNSET:
                meta.output_top_logprobs.append([self._entry(*other) for other in best])
        if piece.ending is None:
            self._so_far[piece.index] = reply
        else:
            meta.finish_reason = _finish_reason(piece.ending, meta.completion_tokens)
            meta.weight_versions = spans = piece.ending.weight_versions
            meta.weight_version = spans[-1].version if spans else self.weight_version
        return encode(reply)

    def _begin(self, piece: Piece) -> SglangGeneration:
        body, prompt, names = self._body, self._prompt_of(piece), self._job.names
        name = (names and names[piece.index // self._job.options.n]) or self.id
        meta = MetaInfo(id=name, prompt_tokens=len(prompt), cached_tokens=piece.cached_tokens)
        self._prompt_tokens += meta.prompt_tokens
        self._cached_tokens += meta.cached_tokens
        if body.return_logprob:
            meta.input_token_logprobs, meta.output_token_logprobs = [], []
            if body.top_logprobs_num:
                meta.output_top_logprobs = []
            if scores := self._scores_of(piece):
                self._add_prompt_scores(meta, prompt, scores)
        return SglangGeneration(piece.index, "", [], meta)

    def _add_prompt_scores(self, meta: MetaInfo, prompt: list[int], scores: Scores) -> None:
        entries = [self._entry(prompt[0], None)]
        tops: list[list[Entry] | None] = [None]
        for token, logprob, best in scored(prompt[1:], scores):
            entries.append(self._entry(token, logprob))
            tops.append([self._entry(*other) for other in best])
        meta.input_token_logprobs = entries[self._body.logprob_start_len :]
        if self._body.top_logprobs_num:
            meta.input_top_logprobs = tops[self._body.logprob_start_len :]

    def _entry(self, token: int, logprob: float | None) -> Entry:
        label = self._model.tokenizer.vocabulary.label
        return logprob, token, label(token) if self._body.return_text_in_logprobs else None


def _finish_reason(ending: Ending, tokens: int) -> FinishReason:
    if ending.reason == "stop":
        return FinishReason("stop", matched=ending.matched)
    if ending.reason == "length":
        return FinishReason("length", length=tokens)
    return FinishReason("abort", message="Aborted")
