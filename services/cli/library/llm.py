"""`LLM`: offline generation with vLLM's calls, on the same services as `sluice serve`."""

import contextlib
import json
import os
import resource
import secrets
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict
from numbers import Integral
from typing import Any, Self

import aiohttp
from tqdm.auto import tqdm

from sluice.services.cli.library.http_client import Item, JsonCalls, Result, call_each
from sluice.services.cli.library.local_server import STOP_SECONDS, LocalServer
from sluice.services.cli.library.outputs import (
    PoolingRequestOutput,
    RequestOutput,
    TokenTexts,
    read_completion,
    read_pooled,
)
from sluice.services.cli.library.params import (
    LoRARequest,
    PoolingParams,
    Prompt,
    SamplingParams,
    TokensPrompt,
    request_fields,
)
from sluice.services.gateway.text.chat_messages import image_urls
from sluice.shared.errors import SluiceError
from sluice.shared.settings import MAX_WAITING

Message = dict[str, Any]
ManyParams = SamplingParams | Sequence[SamplingParams] | None
ManyAdapters = LoRARequest | Sequence[LoRARequest | None] | None
Progress = bool | Callable[..., Any]

MAX_CHOICES = MAX_WAITING // 2  # at once: enough to keep every step full
TOKENIZING_CALLS = 8
PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}
SERVER_ONLY = ("host", "port", "api_key", "admin_key", "max_waiting")
NO_DEADLINE = 10**7  # seconds: a long job's last prompts wait behind all the others


class LLM:
    """A model that is served for this program alone, until `close` or the program's end.

    Each keyword is a flag of `sluice serve`: `max_model_len=2048` is `--max-model-len 2048`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if refused := [name for name in SERVER_ONLY if name in settings]:
            raise TypeError(f"LLM takes no {refused[0]}. To serve others, run `sluice serve`.")
        model, tokenizer = os.fspath(model), settings.get("tokenizer")
        source = (os.fspath(tokenizer), None) if tokenizer else (model, settings.get("revision"))
        self._adapters: dict[str, LoRARequest] = {}  # that are loaded, by name
        self._texts = TokenTexts(*source)
        # Keys keep the machine's other users out. They go by variables, which those cannot read.
        self._key = secrets.token_urlsafe()
        variables = {"SLUICE_API_KEY": secrets.token_urlsafe(), "SLUICE_ADMIN_KEY": self._key}
        if isinstance(token := settings.pop("hf_token", None), str):
            variables["HF_TOKEN"] = token
        flags = as_flags({"request_timeout": NO_DEADLINE} | settings)
        self._server = LocalServer(["serve", model, *flags], variables)
        try:
            self._server.wait_until_healthy(self._show_log)
            [models] = self._call_each(JsonCalls.get, ["/v1/models"], 1)
        except BaseException:
            self.close()
            raise
        self._max_model_len: int = models["data"][0]["max_model_len"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop every service, and delete what they stored."""
        self._server.close()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: ManyParams = None,
        *,
        use_tqdm: Progress = True,
        priority: int | Sequence[int] | None = None,
        lora_request: ManyAdapters = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, and return the results in the prompts' order."""
        tokenized = self._call_each(_tokenize, _listed(prompts), TOKENIZING_CALLS)
        return self._complete(tokenized, sampling_params, use_tqdm, priority, lora_request)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ManyParams = None,
        use_tqdm: Progress = True,
        *,
        priority: int | Sequence[int] | None = None,
        lora_request: ManyAdapters = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of several. The text is raw: no call is parsed."""
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools or [],
            "chat_template_kwargs": chat_template_kwargs or {},
        }

        async def render(calls: JsonCalls, conversation: Any) -> TokensPrompt:
            tokens = (await calls.post("/tokenize", {"messages": conversation} | options))["tokens"]
            text = (await calls.post("/detokenize", {"tokens": tokens}))["prompt"]
            return TokensPrompt(prompt_token_ids=tokens, prompt=text)

        conversations: Any = [messages] if messages and isinstance(messages[0], dict) else messages
        tokenized = self._call_each(render, conversations, TOKENIZING_CALLS)
        images = [image_urls(conversation) for conversation in conversations]
        return self._complete(tokenized, sampling_params, use_tqdm, priority, lora_request, images)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
    ) -> list[PoolingRequestOutput]:
        """Embed each prompt. Its vector is `outputs.embedding`."""
        options = pooling_params, truncate_prompt_tokens, use_tqdm
        return self._pool("/v1/embeddings", _listed(prompts), *options)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
    ) -> list[PoolingRequestOutput]:
        """Score each prompt with the model's `score` head. The result is `outputs.probs`."""
        options = pooling_params, truncate_prompt_tokens, use_tqdm
        return self._pool("/classify", _listed(prompts), *options)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix."""
        self._call_each(lambda calls, path: calls.post(path, {}), ["/admin/cache/clear"], 1)
        return True

    def _complete(
        self,
        prompts: list[TokensPrompt],
        sampling_params: ManyParams,
        use_tqdm: Progress,
        priority: int | Sequence[int] | None,
        lora_request: ManyAdapters,
        images: Sequence[list[str]] = (),
    ) -> list[RequestOutput]:
        all_params = _one_each(sampling_params, len(prompts), "sampling_params")
        priorities = _one_each(priority or 0, len(prompts), "priority")
        adapters = _one_each(lora_request, len(prompts), "lora_request")
        self._load_adapters(set(filter(None, adapters)))

        async def complete(calls: JsonCalls, index: int) -> RequestOutput:
            prompt, params = prompts[index], all_params[index]
            tokens = prompt["prompt_token_ids"]
            body = request_fields(params, self._max_model_len - len(tokens))
            body |= {"prompt": tokens, "priority": priorities[index]}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            if adapters[index]:
                body["model"] = adapters[index].lora_name
            if "cache_salt" in prompt:
                body["cache_salt"] = prompt["cache_salt"]
            if images and images[index]:
                body["content_parts"] = [{"type": "image_url", "url": url} for url in images[index]]
            reply = await calls.post("/v1/completions", body)
            return read_completion(reply, prompt, params or SamplingParams(), self._texts)

        choices = max([1, *(params.n for params in all_params if params)])
        return self._run_prompts(complete, len(prompts), choices, use_tqdm)

    def _load_adapters(self, adapters: set[LoRARequest]) -> None:
        if len({one.lora_name for one in adapters}) < len(adapters):
            raise ValueError("lora_request has two adapters with one lora_name.")

        async def load(calls: JsonCalls, adapter: LoRARequest) -> None:
            await calls.post(
                "/load_lora_adapter",
                {"lora_name": adapter.lora_name, "lora_path": os.fspath(adapter.lora_path)},
            )
            self._adapters[adapter.lora_name] = adapter

        if new := adapters - set(self._adapters.values()):
            self._call_each(load, list(new), 1)

    def _pool(
        self, path: str, prompts: list[Any], params: Any, kept: int | None, use_tqdm: Progress
    ) -> list[PoolingRequestOutput]:
        all_params = _one_each(params, len(prompts), "pooling_params")

        async def pool(calls: JsonCalls, index: int) -> PoolingRequestOutput:
            prompt = _as_dict(prompts[index])
            body = asdict(all_params[index] or PoolingParams())
            body["input"] = prompt.get("prompt_token_ids", prompt.get("prompt"))
            body |= {"cache_salt": prompt.get("cache_salt"), "truncate_prompt_tokens": kept}
            return read_pooled(await calls.post(path, body))

        return self._run_prompts(pool, len(prompts), 1, use_tqdm)

    def _run_prompts(
        self,
        work: Callable[[JsonCalls, int], Awaitable[Result]],
        count: int,
        choices: int,
        use_tqdm: Progress,
    ) -> list[Result]:
        """Do the work of each prompt, by its index, with a progress bar."""
        new_bar = use_tqdm if callable(use_tqdm) else tqdm
        bar = new_bar(total=count, desc="Processed prompts", disable=not use_tqdm)

        async def run(calls: JsonCalls, index: int) -> Result:
            try:
                result = await work(calls, index)
            except ValueError as error:
                raise ValueError(f"Prompt {index}: {error}") from None
            bar.update()
            return result

        # Each call is a connection, and the program needs descriptors of its own too.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        at_once = max(1, min(MAX_CHOICES // choices, descriptors // 2))
        with contextlib.closing(bar):
            return self._call_each(run, range(count), at_once)

    def _call_each(
        self,
        work: Callable[[JsonCalls, Item], Awaitable[Result]],
        items: Sequence[Item],
        at_once: int,
    ) -> list[Result]:
        if not self._server.close.alive:
            raise SluiceError("This LLM is closed.")
        try:
            return call_each(self._server.url, self._key, work, items, at_once)
        except aiohttp.ClientError as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.process.wait(STOP_SECONDS)
            self._server.check_running()
            raise SluiceError(f"The connection to Sluice failed: {error}") from error
        finally:
            self._show_log()

    def _show_log(self) -> None:
        if self._server.close.alive:
            print(self._server.read_new_log(), end="", file=sys.stderr, flush=True)


def as_flags(settings: dict[str, Any]) -> Iterator[str]:
    """Spell keywords as a command line."""
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list | tuple):
            yield from (f"--{flag}", *map(str, value))
        elif value is not None:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _listed(prompts: Any) -> list[Any]:
    """List the prompts, of which a caller may give a single one."""
    is_ids = len(prompts) and isinstance(next(iter(prompts)), Integral)
    return [prompts] if isinstance(prompts, str | dict) or is_ids else list(prompts)


def _as_dict(prompt: Any) -> Any:
    if not isinstance(prompt, dict):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if unknown := prompt.keys() - PROMPT_KEYS:
        raise ValueError(f"A prompt cannot have {min(unknown)!r}.")
    if "prompt_token_ids" in prompt:
        return prompt | {"prompt_token_ids": list(prompt["prompt_token_ids"])}
    return prompt


async def _tokenize(calls: JsonCalls, given: Any) -> TokensPrompt:
    if "prompt_token_ids" in (prompt := _as_dict(given)):
        return prompt
    reply = await calls.post("/tokenize", {"prompt": prompt.get("prompt")})
    return prompt | {"prompt_token_ids": reply["tokens"]}


def _one_each(value: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, for {count} prompts.")
    return value
