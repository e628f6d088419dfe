"""POST /inference/v1/generate: vLLM's route that takes tokens, and gives tokens or text too."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.images import add_images
from sluice.services.gateway.api.logprobs import ChatLogprobs, LogprobWriter, PromptLogprobs
from sluice.services.gateway.api.replay import experts_as_object, masks_as_lists
from sluice.services.gateway.api.replies import Choice, ChoicesReply
from sluice.services.gateway.generation.context import context_of
from sluice.services.gateway.generation.deltas import OutputDelta, RoutedExperts
from sluice.services.gateway.generation.reply import Usage
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.options import (
    Name,
    NonNegativeInt,
    Options,
    PromptImage,
    StreamOptions,
    TopCount,
)
from sluice.services.gateway.inputs.replay import WantedMasks, vllm_routes
from sluice.services.gateway.inputs.unsupported import Generating
from sluice.services.gateway.text.served_model import ServedModel

OutputMode = Literal["tokens", "text"]


class VllmSampling(Options, kw_only=True):
    """The sampling parameters, under vLLM's names."""

    logprobs: TopCount | None = None
    detokenize: bool = True
    cache_salt: Name = ""  # prime-rl sends it here
    routed_experts_prompt_start: NonNegativeInt = 0


class VllmBody(Generating, kw_only=True):
    """A prompt as token ids, and how to continue it."""

    token_ids: list[int]
    content_parts: tuple[PromptImage, ...] = ()
    sampling_params: VllmSampling = field(default_factory=VllmSampling)
    model: str | None = None
    request_id: Name = ""
    cache_salt: Name = ""
    priority: int = 0
    output_mode: OutputMode = "tokens"
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def __post_init__(self) -> None:
        if self.output_mode == "text" and not self.sampling_params.detokenize:
            raise ApiError('output_mode "text" needs detokenize to be true.', "detokenize")


class VllmChoice(Choice, kw_only=True):
    """One choice's token ids and logprobs."""

    text: str | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None
    sampling_mask: list[list[int]] | UnsetType | None = UNSET


class VllmGeneration(Struct):
    """A whole reply, or one chunk of a stream."""

    request_id: str
    created: int
    model: str
    choices: list[VllmChoice]
    weight_version: str
    output_mode: OutputMode
    usage: Usage | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET


async def vllm_generate(submitter: Submitter, request: Request) -> Response:
    """Continue token ids, with vLLM's fields. The model's sampling defaults do not apply."""
    return await _generate(submitter, request, VllmReply)


async def skyrl_generate(submitter: Submitter, request: Request) -> Response:
    """The same as /inference/v1/generate, with routed experts in SkyRL's form."""
    return await _generate(submitter, request, SkyrlReply)


async def _generate(submitter: Submitter, request: Request, reply: type["VllmReply"]) -> Response:
    body, model = await read_body(request, VllmBody), submitter.model
    context = context_of(request)
    adapter = await model.find_adapter(body.model)
    options = body.sampling_params
    job = Job(
        options=options,
        prompts=await model.prompts_of([body.token_ids], "token_ids", caller=context.tenant),
        prompt_field="token_ids",
        stream=body.stream,
        top_logprobs=0 if options.logprob_token_ids else options.logprobs,
        prompt_top_logprobs=options.prompt_logprobs,
        grammar=await model.grammars.for_options(options, context.disconnected, context.tenant),
        model_defaults=False,
        adapters=[adapter],
        cache_salt=body.cache_salt or options.cache_salt,
        priority=body.priority,
        names=[body.request_id],
        routes=vllm_routes(model.routes, options.routed_experts_prompt_start),
    )
    urls = [part.url for part in body.content_parts]
    await add_images(model, job, [urls], "content_parts", context)
    if model.settings.return_sampling_mask:
        job.masks = WantedMasks.of(options, model.vocab_size, has_grammar=bool(job.grammar))
    return await submitter.respond(context, PreparedRequest(job, reply(job, model, body)))


class VllmReply(ChoicesReply):
    """Writes output as token ids, in vLLM's shape."""

    def __init__(self, job: Job, model: ServedModel, body: VllmBody) -> None:
        super().__init__(job, model, "generate", body.stream_options)
        self._body = body
        self._has_text = body.output_mode == "text"
        as_ids = not self._has_text
        self._logprobs = LogprobWriter(model.tokenizer.vocabulary, as_ids=as_ids, with_ids=as_ids)

    def _choice(self, delta: OutputDelta, first: bool) -> Choice:
        wanted = self._job.top_logprobs is not None
        logprobs = self._logprobs.for_chat(delta) if wanted else None
        text = "".join(delta.texts) if self._has_text else UNSET
        choice = VllmChoice(index=delta.index, token_ids=delta.tokens, text=text, logprobs=logprobs)
        if not self._job.stream:  # clients of vLLM read these, asked for or not
            choice.sampling_mask = choice.routed_experts = None
        if self._job.masks:
            choice.sampling_mask = masks_as_lists(delta.masks, self._job.masks)
        if delta.ending:
            choice.weight_versions = delta.ending.closed_spans()
        return choice

    def _routed_experts(self, experts: RoutedExperts) -> Any:
        if self._model.settings.routed_experts_format == "object":
            return experts_as_object(experts, "uint16")
        return super()._routed_experts(experts)

    def _envelope(
        self, choices: list[Any], usage: Usage | UnsetType | None, opening: OutputDelta | None
    ) -> Struct:
        name, model = self._body.request_id or self.id, self._job.model_name(self._model.name)
        version, mode = self.weight_version, self._body.output_mode
        reply = VllmGeneration(name, self._created, model, choices, version, mode, usage)
        if opening:
            prompt = self._prompt_of(opening)
            reply.prompt_logprobs = self._logprobs.for_prompt(prompt, self._scores_of(opening))
            if self._body.return_token_ids:
                reply.prompt_token_ids = prompt
        return reply


class SkyrlReply(VllmReply):
    """Writes vLLM's reply as SkyRL's own route does."""

    def _routed_experts(self, experts: RoutedExperts) -> Any:
        return experts_as_object(experts, "int16")
