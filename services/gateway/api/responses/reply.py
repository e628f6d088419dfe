"""The reply to a Responses request, whole or streamed. It is stored before its end is sent."""

import asyncio
import time
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Raw
from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sluice.services.gateway.api.chat_plan import ChatPlan
from sluice.services.gateway.api.responses.body import (
    IncompleteDetails,
    ResponseBody,
    ResponseFailure,
    ResponseObject,
    ResponseUsage,
)
from sluice.services.gateway.api.responses.items import MessageItem, OutputItem, ReasoningItem
from sluice.services.gateway.api.responses.logprobs import KeptLogprobs
from sluice.services.gateway.api.responses.output import OutputItems
from sluice.services.gateway.api.responses.tools import Toolbox
from sluice.services.gateway.api.token_spans import TokenSpans
from sluice.services.gateway.generation.deltas import Ending, OutputDelta
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import PromptDetails, Reply, Usage
from sluice.services.gateway.http.budgets import GROWING_MEMORY, Claim
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.text.parsers.chat import Parsed
from sluice.services.gateway.text.served_model import ServedModel

# Stores a response, given its id, its JSON and its output. Returns whether that worked.
Save = Callable[[str, bytes, list[OutputItem]], Awaitable[bool]]

STATUS_BY_ENDING: dict[str, Any] = {"stop": "completed", "length": "incomplete"}


class ResponseReply(Reply):
    """Writes one choice's output as the items of a response, and as the events that build them."""

    most_bytes = 16 * 2**20
    _id_separator = "_"

    def __init__(
        self,
        plan: ChatPlan,
        model: ServedModel,
        body: ResponseBody,
        toolbox: Toolbox,
        save: Save | None,
    ) -> None:
        super().__init__(plan.job, model, "resp")
        self.logprobs = KeptLogprobs(plan.job, model) if body.wants_logprobs else None
        self._plan, self._save = plan, save
        self._shows_reasoning = body.include_reasoning
        self._parser = plan.new_parser() if plan.new_parser else None
        self._output = OutputItems(self.id, toolbox)
        self._response = _response_to(
            body, self.id, plan.job.model_name(model.name), store=bool(save)
        )
        self._has_begun = False
        self._tokens = array("I")
        self._cached_tokens = 0
        self._thoughts = bytearray()  # reasoning whose tokens have not been counted yet
        self._spans = TokenSpans(plan.token_bytes, self._tokens)

    def events(self, deltas: list[OutputDelta]) -> bytes:
        output = self._output
        events = b"" if self._has_begun else self._opening_events()
        for delta in deltas:
            self._tokens.extend(delta.tokens)
            self._cached_tokens = delta.cached_tokens or self._cached_tokens
            if self.logprobs:
                self.logprobs.add(delta)
                self.kept_bytes = self.logprobs.bytes_for(len(self._tokens))
            if self._parser:
                parsed = self._plan.parse(self._parser, delta)
                text = parsed.content
                if parsed.reasoning or parsed.calls:
                    events += self._parsed_events(parsed)
                    text = ""
            else:
                text = "".join(delta.texts)
            if text:
                is_plain = output.open_kind is MessageItem and not self.logprobs
                events += output.add(text) if is_plain else self._content_events(text)
            if delta.ending:
                events += self._ending_events(delta.ending)
        return events

    def take_from(self, output: JobOutput) -> list[OutputDelta]:
        if self.kept_bytes:
            output.written(self.kept_bytes)
        self.weight_version = output.weight_version
        return output.take_packed()

    async def closing_events(self, error: ApiError | None) -> bytes:
        """Store the response and send it. A failure is sent in both forms that clients read."""
        output, response = self._output, self._response
        if error is None:
            name = "completed" if response.status == "completed" else "incomplete"
            return output.event(f"response.{name}", response=Raw(await self.finished()))
        details = {"code": error.code, "message": str(error), "param": error.param}
        events = output.close("incomplete") + output.event("error", **details, error=details)
        code: Any = "rate_limit_exceeded" if error.status == 429 else "server_error"
        code = "invalid_prompt" if error.status == 400 else code
        response.status, response.error = "failed", ResponseFailure(code, str(error))
        response.store = False
        return events + output.event("response.failed", response=self._summed_up())

    async def finished(self) -> bytes:
        """The JSON of the ended response, once it is stored."""
        response = self._summed_up()
        data = encode(response)
        if self._save and not await self._save(self.id, data, response.output):
            response.store = False
            return encode(response)
        return data

    def usage(self) -> Usage | None:
        if not self._tokens:
            return None
        prompt, output = len(self._job.prompts[0]), len(self._tokens)
        return Usage(prompt, output, prompt + output, PromptDetails(self._cached_tokens))

    def _opening_events(self) -> bytes:
        self._has_begun, response = True, Raw(encode(self._response))
        names = "response.created", "response.in_progress"
        return b"".join(self._output.event(name, response=response) for name in names)

    def _parsed_events(self, parsed: Parsed) -> bytes:
        output, calls, events = self._output, parsed.calls, b""
        if calls and not calls[0].id:  # the rest of the open call comes before all else
            events, calls = output.add(calls[0].function.arguments), calls[1:]
        if text := parsed.reasoning:
            self._thoughts += text.encode()
            if self._shows_reasoning:
                if output.open_kind is not ReasoningItem:
                    events += output.open_reasoning()
                events += output.add(text)
        if parsed.content:
            events += self._content_events(parsed.content)
        for call in calls:
            events += output.open_call(call)
            events += output.add(call.function.arguments) if call.function.arguments else b""
        return events

    def _content_events(self, text: str) -> bytes:
        output = self._output
        events = b"" if output.open_kind is MessageItem else output.open_message()
        if not self.logprobs:
            return events + output.add(text)
        self._count_reasoning()
        positions = self._spans.take(text, latest=True)
        return events + output.add_scored(text, self.logprobs.json_at(positions))

    def _ending_events(self, ending: Ending) -> bytes:
        output, response = self._output, self._response
        response.status = STATUS_BY_ENDING.get(ending.reason, "cancelled")
        if response.status == "incomplete":
            response.incomplete_details = IncompleteDetails("max_output_tokens")
        events = b"" if output.items else output.open_message()  # clients expect some item
        if response.status != "completed":
            return events + output.close("incomplete")
        response.completed_at = int(time.time())
        return events + output.close()

    def _count_reasoning(self) -> None:
        if self._thoughts:
            self.reasoning_tokens += len(self._spans.take(self._thoughts.decode()))
            self._thoughts.clear()

    def _summed_up(self) -> ResponseObject:
        self._count_reasoning()
        response, prompt, output = self._response, len(self._job.prompts[0]), len(self._tokens)
        response.output, response.weight_version = self._output.items, self.weight_version
        response.usage = ResponseUsage.of(
            prompt, self._cached_tokens, output, self.reasoning_tokens
        )
        return response


@dataclass(slots=True)
class WholeResponse:
    """The ReplyWriter of a response that is not streamed, which stores it before sending it."""

    reply: ResponseReply
    claim: Claim

    async def respond(self, output: JobOutput, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = Response(await self.whole(output), media_type="application/json")
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)

    async def whole(self, output: JobOutput) -> bytes:
        while not output.ended:
            await output.changed.wait()
            output.changed.clear()
        if output.error:
            raise output.error.copy()
        reply = self.reply
        [delta] = reply.take_from(output)
        if reply.logprobs:
            size = reply.logprobs.bytes_for(delta.packed_tokens + len(delta.tokens))
            self.claim.raise_to(self.claim.bytes + size, GROWING_MEMORY)
        if reply.is_long([delta]):
            await asyncio.to_thread(lambda: reply.events([delta.unpacked()]))
        else:
            reply.events([delta])
        return await reply.finished()


def _response_to(body: ResponseBody, id: str, model: str, *, store: bool) -> ResponseObject:
    return ResponseObject(
        id=id,
        created_at=int(time.time()),
        model=model,
        store=store,
        instructions=body.instructions,
        previous_response_id=body.previous_response_id,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        max_output_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_logprobs=body.top_logprobs,
        reasoning=body.reasoning,
        text=body.text,
        truncation=body.truncation,
        metadata=body.metadata,
    )
