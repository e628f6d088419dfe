"""The gateway's view of the served model: it turns a body into a prompt and checks its length."""

import asyncio

from sluice.services.gateway.bodies import ChatBody, CompletionBody, Sampling
from sluice.services.gateway.chat_template import ChatTemplate, find_template_source
from sluice.services.gateway.errors import ApiError
from sluice.services.gateway.sampling import SamplingRules, check_ids, read_defaults, read_eos_ids
from sluice.services.gateway.tokenizer import Tokenizer
from sluice.shared.model_config import read_model_config
from sluice.shared.model_folder import find_folder
from sluice.shared.settings import Settings


class ServedModel:
    def __init__(self, settings: Settings) -> None:
        folder = find_folder(settings.model, settings.revision)
        config = read_model_config(folder)
        self.name = settings.model_name
        self.context_length = config.context_length(settings.max_model_len)
        self._vocab_size = config.vocab_size

        tokenizer_folder = find_folder(settings.tokenizer) if settings.tokenizer else folder
        self.tokenizer = Tokenizer(tokenizer_folder, config.vocab_size)
        source = find_template_source(tokenizer_folder, settings.chat_template)
        self._template = ChatTemplate(source, self.tokenizer.special_tokens) if source else None

        eos_ids = read_eos_ids(folder)
        if self.tokenizer.eos_id is not None:
            eos_ids.add(self.tokenizer.eos_id)
        defaults = read_defaults(folder) if settings.generation_config == "auto" else Sampling()
        self.sampling = SamplingRules(config.vocab_size, eos_ids, defaults)

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise ApiError(
                f"The model {name!r} does not exist. This server has {self.name!r}.",
                "model",
                status=404,
                code="model_not_found",
            )

    async def prompt_of(self, body: CompletionBody | ChatBody) -> list[int]:
        """Text goes to a thread, so that a long one stalls no stream."""
        if isinstance(body, ChatBody):
            prompt = await asyncio.to_thread(self._encode_chat, body)
        elif isinstance(given := body.single_prompt(), str):
            prompt = await asyncio.to_thread(self._encode, given, body)
        else:
            prompt = given
        if not prompt:
            raise ApiError("The prompt has no tokens.", body.prompt_field)
        # Text is checked too: a tokenizer may know more tokens than its model does.
        check_ids(prompt, self._vocab_size, body.prompt_field)
        return prompt

    def _encode_chat(self, body: ChatBody) -> list[int]:
        if self._template is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                "messages",
            )
        variables = {"add_generation_prompt": body.add_generation_prompt}
        text = self._template.render(body.messages, variables | body.chat_template_kwargs)
        return self._encode(text, body)

    def _encode(self, text: str, body: CompletionBody | ChatBody) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=body.add_special_tokens)
        except Exception as error:  # such as a word outside a vocabulary with no unknown token
            raise ApiError(f"Cannot tokenize the prompt: {error}", body.prompt_field) from error


def output_budget(body: CompletionBody | ChatBody, prompt_tokens: int, limit: int) -> int:
    """Return the most tokens to generate, where a prompt and its output may hold `limit`."""
    room = limit - prompt_tokens
    if room < 1:
        wanted, field = "leaves no room for an output", body.prompt_field
    elif body.max_tokens is not None and body.max_tokens > room:
        total = prompt_tokens + body.max_tokens
        wanted, field = f"with {body.max_tokens} output tokens makes {total}", "max_tokens"
    else:
        return body.max_tokens or room
    raise ApiError(
        f"This model's maximum context length is {limit} tokens, but the prompt has "
        f"{prompt_tokens}, which {wanted}.",
        field,
        code="context_length_exceeded",
    )
