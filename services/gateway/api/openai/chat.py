"""POST /v1/chat/completions."""

from starlette.requests import Request
from starlette.responses import Response

from sluice.services.gateway.api.chat_plan import plan_chat
from sluice.services.gateway.api.openai.chat_reply import ChatReply
from sluice.services.gateway.api.openai.spoken_reply import SpokenReply
from sluice.services.gateway.generation.context import RequestContext, context_of
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import read_body
from sluice.services.gateway.inputs.audio import name_of
from sluice.services.gateway.inputs.openai_bodies import ChatBody
from sluice.services.gateway.inputs.replay import vllm_routes
from sluice.services.gateway.speech.pipeline import Pipeline, need_pipeline
from sluice.services.gateway.speech.spoken_chat import SpokenChat
from sluice.services.gateway.text.served_model import ServedModel


async def chat(submitter: Submitter, pipeline: Pipeline | None, request: Request) -> Response:
    """Reply to a conversation, with text, tool calls or audio."""
    body, context = await read_body(request, ChatBody), context_of(request)
    prepared = await prepare_chat(submitter.model, pipeline, body, context)
    return await submitter.respond(context, prepared)


async def prepare_chat(
    model: ServedModel, pipeline: Pipeline | None, body: ChatBody, context: RequestContext
) -> PreparedRequest:
    """Plan a chat and its reply, for a request or a batch's line."""
    if body.audio:
        await need_pipeline(pipeline, "modalities").check(name_of(body.audio.voice), "audio")
    plan = await plan_chat(model, body, context)
    job = plan.job
    if not (body.audio and pipeline):
        if not body.stream:
            job.routes = vllm_routes(model.routes, body.routed_experts_prompt_start)
        return PreparedRequest(job, ChatReply(plan, model, body))

    job.stream = True  # to the stages, if not to the client
    reply, [prompt] = SpokenReply(plan, model, body), job.prompts
    names = list(filter(None, (reply.id, context.name, body.request_id)))
    writer = SpokenChat(pipeline, reply, prompt, names, context.tenant, body.audio, body.stream)
    return PreparedRequest(job, reply, writer)
