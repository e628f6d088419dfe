"""POST /v1/completions."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.images import add_images, refuse_truncation
from sluice.services.gateway.api.logprobs import PromptLogprobs, TextLogprobs
from sluice.services.gateway.api.replies import Choice, ChoicesReply
from sluice.services.gateway.generation.context import RequestContext, context_of
from sluice.services.gateway.generation.deltas import OutputDelta
from sluice.services.gateway.generation.footprint import check_echo
from sluice.services.gateway.generation.reply import Usage
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import CompletionBody, split_prompts
from sluice.services.gateway.inputs.replay import vllm_routes
from sluice.services.gateway.text.served_model import ServedModel


class CompletionChoice(Choice, kw_only=True):
    """One choice of a completion, or what one chunk adds to it."""

    text: str
    logprobs: TextLogprobs | None = None
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET


class Completion(Struct):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    weight_version: str
    usage: Usage | UnsetType | None = UNSET


async def completions(submitter: Submitter, request: Request) -> Response:
    """Continue one or more prompts, or score them."""
    body, context = await read_body(request, CompletionBody), context_of(request)
    return await submitter.respond(
        context, await prepare_completion(submitter.model, body, context)
    )


async def prepare_completion(
    model: ServedModel, body: CompletionBody, context: RequestContext
) -> PreparedRequest:
    """Tokenize a completion's prompts and check its grammar, for a request or a batch's line."""
    adapter = await model.find_adapter(body.model)
    if body.logprob_token_ids and body.max_tokens == 0:
        problem = "logprob_token_ids applies to output tokens, and max_tokens is 0."
        raise ApiError(problem, "logprob_token_ids")
    given, kept = split_prompts(body.prompt, "prompt"), model.kept_tokens(body)
    prompts = await model.prompts_of(
        given,
        "prompt",
        add_special_tokens=body.add_special_tokens,
        kept=kept,
        caller=context.tenant,
    )
    scored = [body.prompt_logprobs, body.logprobs if body.echo else None]
    job = Job(
        options=body,
        prompts=prompts,
        prompt_field="prompt",
        stream=body.stream,
        top_logprobs=body.logprobs,
        prompt_top_logprobs=max((count for count in scored if count is not None), default=None),
        grammar=await model.grammars.for_options(body, context.disconnected, context.tenant),
        cache_salt=body.cache_salt,
        adapters=[adapter],
        priority=body.priority,
        names=[body.request_id] * len(prompts),
        routes=None if body.stream else vllm_routes(model.routes, body.routed_experts_prompt_start),
    )
    if urls := [part.url for part in body.content_parts]:
        refuse_truncation(body)
        await add_images(model, job, [urls] * len(prompts), "content_parts", context)
    echoes = []
    if body.echo:
        echoed: Sequence[str | list[int]] = prompts if kept or urls else given
        if kept and body.add_special_tokens and isinstance(given[0], str):
            echoed = [model.tokenizer.without_added(prompt) for prompt in prompts]
        echoes = await asyncio.to_thread(_texts, model, echoed, body.n)
    return PreparedRequest(job, CompletionReply(job, model, body, echoes))


def _texts(model: ServedModel, prompts: Sequence[str | list[int]], n: int) -> list[str]:
    vocabulary = model.tokenizer.vocabulary
    ids = (token for prompt in prompts if isinstance(prompt, list) for token in prompt)
    check_echo(n * sum(len(vocabulary.token_bytes[token]) for token in ids))
    return [prompt if isinstance(prompt, str) else vocabulary.decode(prompt) for prompt in prompts]


class CompletionReply(ChoicesReply):
    """Writes a completion's output, with its prompt's text and logprobs if they are echoed."""

    repeats_scores = True

    def __init__(
        self, job: Job, model: ServedModel, body: CompletionBody, echoes: list[str]
    ) -> None:
        super().__init__(job, model, "cmpl", body.stream_options)
        self._body = body
        self._echoes = echoes
        self._logprobs = self._logprob_writer(body.return_tokens_as_token_ids)
        has_more = body.logprobs is not None or body.return_token_ids
        self._is_text_only = not (has_more or self._stream_options.continuous_usage_stats)

    @property
    def echoed_characters(self) -> int:
        return sum(map(len, self._echoes)) * self._body.n

    def _choice(self, delta: OutputDelta, first: bool) -> Choice:
        body = self._body
        echo = self._echoes[delta.index // body.n] if body.echo else ""
        choice = CompletionChoice(index=delta.index, text="".join(delta.texts))
        if not body.stream:  # clients of vLLM read these as attributes, asked for or not
            choice.token_ids = choice.prompt_token_ids = choice.prompt_logprobs = None
        if body.return_token_ids:
            choice.token_ids = delta.tokens
        if first:
            self._add_prompt(choice, delta, echo)
        if body.logprobs is not None and choice.logprobs is None:
            choice.logprobs = self._logprobs.for_text(delta, len(echo))
        return choice

    def _add_prompt(self, choice: CompletionChoice, delta: OutputDelta, echo: str) -> None:
        body, prompt, scores = self._body, self._prompt_of(delta), self._scores_of(delta)
        choice.text = echo + choice.text
        if body.return_token_ids:
            choice.prompt_token_ids = prompt
        if body.prompt_logprobs is not None:
            choice.prompt_logprobs = self._logprobs.for_prompt(prompt, scores, body.prompt_logprobs)
        if body.echo and body.logprobs is not None and scores:
            choice.logprobs = self._logprobs.for_echo(prompt, scores, body.logprobs, echo, delta)

    def _envelope(
        self, choices: list[Any], usage: Usage | UnsetType | None, opening: OutputDelta | None
    ) -> Struct:
        model, version = self._job.model_name(self._model.name), self.weight_version
        return Completion(self.id, "text_completion", self._created, model, choices, version, usage)
