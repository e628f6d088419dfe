"""A request's images, for every route: reading them, and putting them into its prompts."""

from collections.abc import Sequence

from sluice.services.gateway.generation.context import RequestContext
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.images.placement import attach, expand
from sluice.services.gateway.images.reader import PictureBudget
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import Body, Conversation
from sluice.services.gateway.text.chat_messages import image_urls
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.attachments import Attachment


async def add_images(
    model: ServedModel, job: Job, urls: Sequence[Sequence[str]], field: str, context: RequestContext
) -> None:
    """Give each of a job's prompts its images, in place of its image tokens. Raises ApiError."""
    if not any(urls):
        return
    salt = context.account.caller.salt + job.cache_salt
    budget = PictureBudget(context.tenant, salt, context.claim, field, model.context_length)
    for index, own in enumerate(urls):
        attachments: tuple[Attachment, ...] = ()
        if pictures := await model.pictures.read(own, budget):
            token = model.pictures.vision.image_token_id
            prompt = job.prompts[index] = expand(job.prompts[index], pictures, token, field)
            attachments = attach(prompt, pictures, token, field)
        job.attachments.append(attachments)
        job.contents |= {tile.digest: tile.data for one in pictures for tile in one.tiles}


async def add_chat_images(
    model: ServedModel, job: Job, chat: Conversation, context: RequestContext
) -> None:
    """Do the same for the images in a chat's messages."""
    if urls := image_urls(chat.messages):
        refuse_truncation(chat)
        await add_images(model, job, [urls], "messages", context)


def refuse_truncation(body: Body) -> None:
    if body.truncate_prompt_tokens is not None:
        problem = "truncate_prompt_tokens cannot be used with images, which it could cut."
        raise ApiError(problem, "truncate_prompt_tokens", code="unsupported_parameter")


async def with_image_tokens(
    model: ServedModel, prompt: list[int], chat: Conversation, context: RequestContext
) -> list[int]:
    """Return a chat's prompt with its images' tokens, even if it is then too long to run."""
    budget = PictureBudget(context.tenant, context.account.caller.salt, context.claim, "messages")
    if not (pictures := await model.pictures.read(image_urls(chat.messages), budget)):
        return prompt
    return expand(prompt, pictures, model.pictures.vision.image_token_id, "messages")
