"""From a body to a job with a choice for each input, for a request or for a batch's line.

The job generates nothing, and otherwise takes the path of any other: so limits, usage, failover and
the record hold for it too.
"""

from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.pooling.bodies import ClassifyBody, EmbeddingBody, PoolingBody
from sluice.services.gateway.api.pooling.replies import ClassifyReply, EmbeddingReply, PoolingReply
from sluice.services.gateway.generation.context import RequestContext, context_of
from sluice.services.gateway.generation.footprint import RECEIVED_COPIES
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.http.errors import ApiError, reply_too_large
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import Conversation, Messages, split_prompts
from sluice.services.gateway.inputs.options import Options
from sluice.services.gateway.inputs.sampling import too_long
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.model.pooling import PoolingConfig


async def embeddings(submitter: Submitter, request: Request) -> Response:
    """Embed texts, token ids or a conversation."""
    body, context = await read_body(request, EmbeddingBody), context_of(request)
    return await submitter.respond(context, await prepare_embeddings(submitter, body, context))


async def classify(submitter: Submitter, request: Request) -> Response:
    """Score texts, token ids or a conversation with the model's `score` head."""
    body, context = await read_body(request, ClassifyBody), context_of(request)
    return await submitter.respond(context, await prepare_classify(submitter, body, context))


async def prepare_embeddings(
    submitter: Submitter, body: EmbeddingBody, context: RequestContext
) -> PreparedRequest:
    model = submitter.model
    adapter = await model.find_adapter(body.model)
    pooling = model.require_pooling(with_labels=False)
    if (wanted := body.dimensions) and wanted > model.vector_width:
        problem = f"dimensions is {wanted}, and this model's vectors have {model.vector_width}."
        raise ApiError(problem, "dimensions")
    if wanted and wanted not in (pooling.allowed_dimensions or [wanted]):
        allowed = ", ".join(map(str, pooling.allowed_dimensions))
        raise ApiError(f"dimensions is {wanted}, and this model takes {allowed}.", "dimensions")
    prompts = await _tokenize(submitter, body, context, _prompt_text(pooling, body))
    job = _job(submitter, body, prompts)
    job.adapters = [adapter]
    return _claimed(job, EmbeddingReply(job, model, pooling, body), context)


async def prepare_classify(
    submitter: Submitter, body: ClassifyBody, context: RequestContext
) -> PreparedRequest:
    model = submitter.model
    adapter = await model.find_adapter(body.model)
    pooling = model.require_pooling(with_labels=True)
    prompts = await _tokenize(submitter, body, context, "")
    for prompt in prompts:  # transformers scores the last token that is not padding
        while len(prompt) > 1 and prompt[-1] == pooling.pad_token_id:
            prompt.pop()
    job = _job(submitter, body, prompts)
    job.adapters = [adapter]
    return _claimed(job, ClassifyReply(job, model, "classify", pooling, body), context)


def _prompt_text(pooling: PoolingConfig, body: EmbeddingBody) -> str:
    """Find the folder's prompt for a request's texts. Ids and messages go as they are."""
    name, prompts = body.prompt_name, dict(pooling.prompts)
    if name and name not in prompts:
        known = ", ".join(prompts) or "none"
        raise ApiError(f"This model has no prompt {name!r}. It has {known}.", "prompt_name")
    given = body.input
    if not (isinstance(given, str) or (given and isinstance(given[0], str))):
        if name:
            raise ApiError("prompt_name needs the input to be text.", "prompt_name")
        return ""
    text = prompts.get(pooling.default_prompt if name is None else name, "")
    if text and pooling.reads_every_token and not (pooling.pools_prompt or pooling.as_chat):
        raise ApiError(
            "This model leaves its prompt out of the pooling (include_prompt), which Sluice does "
            'not support. A prompt_name of "" embeds the input with no prompt.',
            "prompt_name",
            code="unsupported_parameter",
        )
    return text


async def _tokenize(
    submitter: Submitter, body: PoolingBody, context: RequestContext, prompt: str
) -> list[list[int]]:
    model, count = submitter.model, body.truncate_prompt_tokens
    if (count := model.max_model_len if count == -1 else count) == 0:
        raise ApiError("truncate_prompt_tokens would leave no input.", "truncate_prompt_tokens")
    if body.messages:
        return [await _tokenize_chat(model, body, body.messages, count, context)]
    given = split_prompts([] if body.input is None else body.input, "input")
    if isinstance(given[0], str) and model.pooling and model.pooling.as_chat:
        opening = [{"role": "system", "content": prompt}] if prompt else []
        chats = ([*opening, {"role": "user", "content": text}] for text in given)
        return [await _tokenize_chat(model, body, chat, count, context) for chat in chats]
    kept = count and (slice(-count, None) if body.truncation_side == "left" else slice(count))
    return await model.prompts_of(
        [prompt + text for text in given if isinstance(text, str)] if prompt else given,
        "input",
        add_special_tokens=body.add_special_tokens is not False,
        kept=kept or None,
        caller=context.tenant,
    )


async def _tokenize_chat(
    model: ServedModel,
    body: PoolingBody,
    messages: Messages,
    kept_tokens: int | None,
    context: RequestContext,
) -> list[int]:
    conversation = Conversation(
        messages=messages,
        tools=body.tools,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
        add_special_tokens=bool(body.add_special_tokens),
        truncate_prompt_tokens=kept_tokens,
        truncation_side=body.truncation_side,
    )
    return (await model.chat_prompt(conversation, context.tenant))[1]


def _job(submitter: Submitter, body: PoolingBody, prompts: list[list[int]]) -> Job:
    field = "messages" if body.messages else "input"
    if (longest := max(map(len, prompts))) > (limit := submitter.model.max_model_len):
        raise too_long(limit, f"{longest}. truncate_prompt_tokens -1 would cut it to fit", field)
    return Job(
        options=Options(max_tokens=0, temperature=0, ignore_eos=True),
        prompts=prompts,
        prompt_field=field,
        stream=False,
        top_logprobs=None,
        prompt_top_logprobs=None,
        model_defaults=False,
        cache_salt=body.cache_salt,
        priority=body.priority,
        names=[body.request_id] * len(prompts),
        vector_width=submitter.model.vector_width,
    )


def _claimed(job: Job, reply: PoolingReply, context: RequestContext) -> PreparedRequest:
    """Claim the memory of a job's vectors, or refuse it before any is computed."""
    held = context.claim.bytes + job.choices * job.vector_width * 4 * RECEIVED_COPIES
    sizes = [(held, limits.MAX_REQUEST_BYTES, "of the gateway's memory")]
    if context.account.in_batch:
        sizes.append((reply.json_bytes, limits.MAX_BATCH_REPLY_BYTES, "as JSON, in a batch"))
    for size, most, what in sizes:
        if size > most:
            problem = f"The {job.choices} vectors could take {size} bytes {what}"
            raise reply_too_large(f"{problem}; the most is {most}.", job.prompt_field)
    context.claim.raise_to(held)
    return PreparedRequest(job, reply)
