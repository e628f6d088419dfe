"""The gateway's view of the served model: its tokenizer, template, defaults and grammars."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.http.limits import MAX_SUBMITTED_TOKENS, MAX_TEXT_TOKENS
from sluice.services.gateway.images.reader import PictureReader
from sluice.services.gateway.inputs.job import NamedAdapter
from sluice.services.gateway.inputs.openai_bodies import Body, Conversation
from sluice.services.gateway.inputs.sampling import check_ids, too_long
from sluice.services.gateway.text.adapter_names import AdapterNames
from sluice.services.gateway.text.chat_format import ChatFormat
from sluice.services.gateway.text.chat_messages import image_urls
from sluice.services.gateway.text.generation_config import sampling_rules
from sluice.services.gateway.text.grammar.cache import GrammarCache
from sluice.services.gateway.text.threads import TextThreads
from sluice.services.gateway.text.tokenizer import MAX_WORD_BYTES, Tokenizer
from sluice.shared.model.config import check_overrides, read_served_config
from sluice.shared.model.folder import find_folder
from sluice.shared.model.pooling import PoolingConfig
from sluice.shared.replay import route_shape
from sluice.shared.settings import Settings

INLINE_TOKENS = 2**14  # more ids than this are checked in a thread
# A text with more characters than this for each token of the context is hardly going to fit.
PROBE_CHARACTERS = 8
PROBE_SLACK = 64  # tokens that the cut at the end of a probe could add
SLICE_CHARACTERS = 2**18
MESSAGE_CHARACTERS = 256  # rendering a message costs about as much as tokenizing so many


class ServedModel:
    """Turns a request's prompts or messages into checked token ids, for the one served model."""

    def __init__(self, settings: Settings) -> None:
        folder = find_folder(settings.model, settings.revision)
        config = read_served_config(folder, settings)
        check_overrides(folder, settings.hf_overrides)
        self.settings = settings
        self.name, self.names = settings.model_name, settings.model_names
        self.adapters = AdapterNames(settings)
        self.context_length = config.context_length(settings.max_model_len)
        self.request_limits: Callable[[], list[int]] = list  # of the replicas
        self.vocab_size = config.vocab_size
        self.fingerprint = config.fingerprint
        self.routes = route_shape(config, settings.enable_return_routed_experts)
        self.pooling = config.pooling
        self.vector_width = config.pooling.width(config.hidden_size) if config.pooling else 0

        tokenizer_folder = find_folder(settings.tokenizer) if settings.tokenizer else folder
        self.tokenizer = Tokenizer(tokenizer_folder, config.vocab_size)
        self.chat = ChatFormat(tokenizer_folder, self.tokenizer, settings)
        self.threads = TextThreads()
        markers = partial(self.tokenizer.encode, add_special_tokens=False)
        self.pictures = PictureReader(folder, settings, markers)
        self.grammars = GrammarCache(folder, tokenizer_folder, config.vocab_size)
        self.sampling = sampling_rules(settings, folder, config.vocab_size, self.chat.stop_ids)

    @property
    def max_model_len(self) -> int:
        """The most tokens that every replica's context and pool hold, or else the model's own."""
        spare = bool(self.pooling)  # the token that stands for a vector
        return min((limit - spare for limit in self.request_limits()), default=self.context_length)

    async def find_adapter(self, name: str | None, field: str = "model") -> NamedAdapter | None:
        """Return the adapter that a request names, or None for the base model. Raises ApiError."""
        if not name or name.rstrip("/") in (own.rstrip("/") for own in self.names):
            return None
        base, _, after = name.rpartition(":")  # SGLang's spelling
        for spelling in (name, after) if base in self.names else (name,):
            if adapter := await self.adapters.find(spelling):
                return adapter
        known = ", ".join(map(repr, self.names))
        known += ", and the adapters that /v1/models lists" if self.settings.enable_lora else ""
        problem = f"The model {name!r} does not exist. This server has {known}."
        raise ApiError(problem, field, status=404, code="model_not_found")

    def require_pooling(self, *, with_labels: bool) -> PoolingConfig:
        """Return how the model pools, or refuse a request for what it does not give."""
        if not self.pooling or bool(self.pooling.labels) != with_labels:
            raise self.wrong_route()
        return self.pooling

    def wrong_route(self) -> ApiError:
        if not self.pooling:
            problem = "generates text. To have it give embeddings, serve it with --runner pooling"
        elif self.pooling.labels:
            problem = "is served as a classifier. Use /classify"
        else:
            problem = "is served for embeddings. Use /v1/embeddings, or give --runner generate"
        return ApiError(f"The model {self.name!r} {problem}.", "model", code="unsupported_route")

    async def prompts_of(
        self,
        given: Sequence[str | list[int]],
        field: str,
        *,
        add_special_tokens: bool = True,
        kept: slice | None = None,
        caller: str = "",
    ) -> list[list[int]]:
        """Return each prompt as checked token ids. Long work goes to a thread."""

        def prepare() -> list[list[int]]:
            return self._prompts_of(given, field, add_special_tokens, kept)

        size = sum(map(len, given))
        if isinstance(given[0], str) or size > INLINE_TOKENS:
            return await self.threads.run(caller, size, prepare)
        return prepare()

    async def chat_prompt(self, body: Conversation, caller: str) -> tuple[str, list[int]]:
        """Render and tokenize a chat in a thread. Return its text and its token ids."""

        def prepare() -> tuple[str, list[int]]:
            text, kept = self.render(body), self.kept_tokens(body)
            return text, self._prompts_of([text], "messages", body.add_special_tokens, kept)[0]

        return await self.threads.run(caller, size_of_chat(body), prepare)

    def render(self, body: Conversation) -> str:
        """Render a chat. Each of its images has one token, for `api/images.py` to expand."""
        self.pictures.check_count(image_urls(body.messages), "messages")
        return self.chat.render(body)

    def kept_tokens(self, body: Body) -> slice | None:
        """The part of a prompt that truncate_prompt_tokens keeps."""
        count = body.truncate_prompt_tokens
        if count is None:
            return None
        if count == -1:
            count = self.max_model_len - (body.max_tokens or 1)
        if count < 1:
            raise ApiError(
                "truncate_prompt_tokens would leave no prompt.", "truncate_prompt_tokens"
            )
        return slice(-count, None) if body.truncation_side == "left" else slice(count)

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize a text. One that may pass the limit is first counted in small slices."""
        self._check_words(text, field)
        if len(text) > SLICE_CHARACTERS and len(text.encode()) > MAX_TEXT_TOKENS:
            count = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                count += self._count(text, slice(start, start + SLICE_CHARACTERS), field)
                if count > MAX_TEXT_TOKENS:
                    raise ApiError(f"{field} holds a text of over {MAX_TEXT_TOKENS} tokens.", field)
        return self._encode(text, field, add_special_tokens=add_special_tokens)

    def _count(self, text: str, part: slice, field: str) -> int:
        piece = type(text)(text[part])  # a part of an AliasedText is one too
        self._check_words(piece, field)
        return len(self._encode(piece, field, add_special_tokens=False))

    def _check_words(self, text: str, field: str) -> None:
        if self.tokenizer.has_overlong_word(text):
            problem = f"{field} holds over {MAX_WORD_BYTES} bytes that the tokenizer cannot split."
            raise ApiError(problem, field)

    def _encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # such as a word outside a vocabulary with no unknown token
            raise ApiError(f"Cannot tokenize the prompt: {error}", field) from error

    def _prompts_of(
        self,
        given: Sequence[str | list[int]],
        field: str,
        add_special_tokens: bool,
        kept: slice | None,
    ) -> list[list[int]]:
        prompts, total = [], 0
        for prompt in given:
            if isinstance(prompt, str):
                if kept is None:
                    self._refuse_early(prompt, field)
                prompt = self.encode(prompt, field, add_special_tokens=add_special_tokens)
                if kept and add_special_tokens:
                    prompt = self.tokenizer.truncated(prompt, kept)
            prompts.append(self._checked(prompt[kept] if kept else prompt, field))
            if (total := total + len(prompts[-1])) > MAX_SUBMITTED_TOKENS:
                raise ApiError(f"{field} holds over {MAX_SUBMITTED_TOKENS} tokens.", field)
        return prompts

    def _refuse_early(self, text: str, field: str) -> None:
        """Refuse a text whose start overflows the context, without paying for the rest."""
        size = PROBE_CHARACTERS * (self.context_length + PROBE_SLACK)
        while 2 * size < len(text):
            count = self._count(text, slice(size), field)
            if count > self.context_length + PROBE_SLACK:
                has = f"{count} in the first {size} of its {len(text)} characters"
                raise too_long(self.context_length, has, field)
            size *= 2

    def _checked(self, prompt: list[int], field: str) -> list[int]:
        if not prompt:
            raise ApiError("The prompt has no tokens.", field)
        # Text is checked too: a tokenizer may know more tokens than its model does.
        check_ids(prompt, self.vocab_size, field)
        return prompt


def size_of_chat(body: Conversation) -> int:
    """What a chat costs to render and tokenize, in characters."""
    given = [body.messages, body.tools, body.documents, body.chat_template_kwargs]
    return len(msgspec.msgpack.encode(given)) + MESSAGE_CHARACTERS * len(body.messages)
