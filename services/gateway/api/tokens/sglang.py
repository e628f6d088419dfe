"""POST /generate: SGLang's native route."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.images import add_images
from sluice.services.gateway.api.logprobs import Scored, scored, scored_prompt
from sluice.services.gateway.api.replay import (
    experts_as_int32,
    mask_lists,
    masks_as_base64,
    masks_as_lists,
)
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
from sluice.services.gateway.inputs.replay import LAST_POSITION, WantedMasks, WantedRoutes
from sluice.services.gateway.inputs.unsupported import Generating
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import Extras, Scores

SglangLogprob = tuple[float | None, int, str | None]  # a logprob, its token, and the token's text
INLINE_BYTES = 2**19  # of the output so far. Past this, a stream's chunks are made in a thread
TOP_P_IDS = "return_top_p_token_ids"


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
    custom_params: dict[str, Any] | None = None  # only slime's return_top_p_token_ids

    def __post_init__(self) -> None:
        for name in self.custom_params or ():
            if name != TOP_P_IDS:
                problem = f"custom_params may only have {TOP_P_IDS}, and not {name[:64]}."
                raise ApiError(problem, "custom_params", code="unsupported_parameter")

    @property
    def returns_top_p_ids(self) -> bool:
        return bool(self.custom_params and self.custom_params[TOP_P_IDS])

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
    # URLs or bare base64: a prompt's, or for a list of prompts an entry each.
    image_data: str | list[str | list[str] | None] = ""
    sampling_params: SglangSampling = field(default_factory=SglangSampling)
    rid: Name | list[Name] = ""
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: TopCount = 0
    return_text_in_logprobs: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Meta(ge=LAST_POSITION)] = 0
    lora_path: str | list[str | None] | None = None  # an adapter's name, or one for each prompt
    cache_salt: Name = ""
    stream: bool = False


class SglangFinishReason(Struct, omit_defaults=True):
    """Why the output ended."""

    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    length: int | None = None
    message: str | None = None


class MetaInfo(Struct, kw_only=True):
    """A generation's token counts, weight versions, logprobs and data for replay."""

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
    output_token_sampling_mask: list[list[int]] | UnsetType = UNSET
    output_token_sampling_logprobs: list[float] | UnsetType = UNSET
    output_token_sampling_mask_length: int | UnsetType = UNSET
    top_p_token_ids: str | UnsetType = UNSET
    top_p_token_offsets: str | UnsetType = UNSET  # must follow the ids, which count them
    routed_experts: str | UnsetType = UNSET
    routed_experts_start_len: int | UnsetType = UNSET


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
    wanted = body.lora_path if isinstance(body.lora_path, list) else [body.lora_path]
    if len(wanted) not in (1, len(prompts)):
        raise ApiError("lora_path must be one name, or have one for each prompt.", "lora_path")
    found = {name: await model.find_adapter(name, "lora_path") for name in dict.fromkeys(wanted)}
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
        adapters=[found[name] for name in wanted],
        cache_salt=body.cache_salt,
        names=names,
    )
    _ask_for_replay(job, body, model)
    is_batch = isinstance(given, list) and not isinstance(given[0], int)
    if body.image_data:
        urls = _image_urls(body.image_data, len(prompts) if is_batch else None)
        await add_images(model, job, urls, "image_data", context)
    listed = job.choices > 1 or is_batch
    return await submitter.respond(
        context, PreparedRequest(job, SglangReply(job, model, body, listed))
    )


def _image_urls(given: str | list[Any], batch: int | None) -> list[list[str]]:
    """List each prompt's images. `batch` is the number of prompts, if they came as a list."""
    entries = [given] * (batch or 1) if isinstance(given, str) or not batch else given
    urls = [[entry] if isinstance(entry, str) else entry or [] for entry in entries]
    if len(urls) != (batch or 1) or not all(isinstance(url, str) for own in urls for url in own):
        problem = "image_data must list a prompt's images, or have an entry for each prompt."
        raise ApiError(problem, "image_data")
    return [[url if ":" in url[:16] else f"data:;base64,{url}" for url in own] for own in urls]


def _ask_for_replay(job: Job, body: SglangBody, model: ServedModel) -> None:
    options = body.sampling_params
    if body.return_sampling_mask or options.returns_top_p_ids:
        job.masks = WantedMasks.of(options, model.vocab_size, has_grammar=bool(job.grammar))
    if options.returns_top_p_ids:  # slime's trainer normalises over those ids too
        job.logprobs_mode = "processed_logprobs"
    if body.return_routed_experts:
        if not model.routes:
            problem = "return_routed_experts needs a server with --enable-return-routed-experts."
            raise ApiError(problem, "return_routed_experts", code="unsupported_parameter")
        start = body.routed_experts_start_len
        job.routes = WantedRoutes(model.routes, start, "routed_experts_start_len")


class SglangReply(Reply):
    """Writes output in SGLang's shape, with a reply of its own for each choice."""

    repeats_scores = repeats_output = True

    def __init__(self, job: Job, model: ServedModel, body: SglangBody, listed: bool) -> None:
        super().__init__(job, model, "generate")
        self._body = body
        self._listed = listed
        self._so_far: dict[int, SglangGeneration] = {}
        self._masks: dict[int, list[Extras]] = {}  # for slime, which gets them at a choice's end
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
        if self._job.masks:
            self._add_masks(meta, delta, self._job.masks)
        if delta.ending is None:
            self._so_far[delta.index] = reply
        else:
            meta.finish_reason = _finish_reason(delta.ending, meta.completion_tokens)
            meta.weight_versions = spans = delta.ending.closed_spans()
            meta.weight_version = spans[-1].version if spans else self.weight_version
            if experts := delta.ending.experts:
                meta.routed_experts = experts_as_int32(experts)
                meta.routed_experts_start_len = experts.start
        return reply

    def _add_masks(self, meta: MetaInfo, delta: OutputDelta, wanted: WantedMasks) -> None:
        if self._body.return_sampling_mask:
            if self._job.stream:
                for run in mask_lists(delta.masks, wanted) if delta.masks else [[]]:
                    so_far = meta.output_token_sampling_mask
                    meta.output_token_sampling_mask = self._array(run, so_far)
            else:
                meta.output_token_sampling_mask = masks_as_lists(delta.masks, wanted)
            logprobs = (one.mask_logprob for one in delta.masks)
            earlier = meta.output_token_sampling_logprobs
            meta.output_token_sampling_logprobs = self._array(logprobs, earlier)
            meta.output_token_sampling_mask_length = meta.completion_tokens
        if self._body.sampling_params.returns_top_p_ids:
            self._masks.setdefault(delta.index, []).extend(delta.masks)
            self.kept_bytes += delta.extra_bytes
            if delta.ending and (masks := self._masks.pop(delta.index)):
                meta.top_p_token_ids, meta.top_p_token_offsets = masks_as_base64(masks, wanted)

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
