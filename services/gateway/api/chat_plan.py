"""The front door of every chat API: from a conversation to its prompt, grammar and parser."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from sluice.services.gateway.api.images import add_chat_images
from sluice.services.gateway.generation.context import RequestContext
from sluice.services.gateway.generation.deltas import Ending, OutputDelta
from sluice.services.gateway.generation.submit import token_bytes_of
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.inputs.openai_bodies import Conversation
from sluice.services.gateway.text.parsers.chat import ChatParser, Parsed
from sluice.services.gateway.text.reply_format import reply_format
from sluice.services.gateway.text.served_model import ServedModel


@dataclass(slots=True)
class ChatPlan:
    """The job that answers a conversation, and how to read its output."""

    job: Job
    new_parser: Callable[[], ChatParser] | None  # one a choice. None if all the text is content
    eos_ids: Container[int | str]
    token_bytes: list[bytes]  # the text of each token, as the parser gets it

    def parse(self, parser: ChatParser, delta: OutputDelta) -> Parsed:
        """Split an unpacked delta into reasoning, content and tool calls."""
        if (ending := delta.ending) is None:
            return parser.add("".join(delta.texts), last=False)
        return parser.add("".join(delta.texts), last=True, cut=not self.ends_turn(ending))

    def ends_turn(self, ending: Ending) -> bool:
        """Whether the model ended by itself. A caller's stop cuts a reply, as max_tokens does."""
        matched = ending.matched
        return ending.reason == "stop" and (matched is None or matched in self.eos_ids)


async def plan_chat(
    model: ServedModel, conversation: Conversation, context: RequestContext
) -> ChatPlan:
    """Render and tokenize a conversation and check its grammar. Raises ApiError."""
    adapter = await model.find_adapter(conversation.model)
    text, prompt = await model.chat_prompt(conversation, context.tenant)
    form, grammar = reply_format(model.chat, conversation, text), None
    if form.structure:
        grammar = await model.grammars.for_structure(
            form.structure, form.field, context.disconnected, context.tenant
        )
    job = Job(
        options=conversation,
        prompts=[prompt],
        prompt_field=conversation.json_name("messages"),
        stream=conversation.stream,
        top_logprobs=conversation.top_logprobs if conversation.logprobs else None,
        prompt_top_logprobs=conversation.prompt_logprobs,
        grammar=grammar,
        token_bytes=form.token_bytes,
        adapters=[adapter],
        cache_salt=conversation.cache_salt,
        priority=conversation.priority,
        names=[conversation.request_id],
    )
    await add_chat_images(model, job, conversation, context)
    if conversation.thinking_token_budget is not None:
        job.thinking = model.chat.thinking_after(text, conversation)
    return ChatPlan(job, form.new_parser, model.sampling.eos_ids, token_bytes_of(job, model))
