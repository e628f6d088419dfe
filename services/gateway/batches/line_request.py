"""Runs a batch line's body through the code that prepares and submits a live request."""

import asyncio
import logging

from sluice.services.gateway.api.openai.chat import prepare_chat
from sluice.services.gateway.api.openai.completions import prepare_completion
from sluice.services.gateway.api.pooling.bodies import ClassifyBody, EmbeddingBody
from sluice.services.gateway.api.pooling.routes import prepare_classify, prepare_embeddings
from sluice.services.gateway.api.responses.body import ResponseBody
from sluice.services.gateway.api.responses.create import prepare_response
from sluice.services.gateway.api.responses.store import ResponseStore
from sluice.services.gateway.batches.batch_store import Lease
from sluice.services.gateway.generation.context import RequestContext
from sluice.services.gateway.generation.submit import PreparedRequest, Submitter
from sluice.services.gateway.http.body import decode_body
from sluice.services.gateway.http.budgets import Budgets
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.openai_bodies import ChatBody, CompletionBody
from sluice.services.gateway.speech.pipeline import Pipeline
from sluice.services.gateway.telemetry.middleware import RequestRecorder
from sluice.services.gateway.tenants.account import Account

log = logging.getLogger(__name__)


class LineSubmitter:
    """Gives a line the answer, the limits and the telemetry of a POST to its batch's endpoint."""

    def __init__(
        self,
        submitter: Submitter,
        pipeline: Pipeline | None,
        responses: ResponseStore,
        budgets: Budgets,
        recorder: RequestRecorder,
    ) -> None:
        self._submitter = submitter
        self._pipeline = pipeline
        self._responses = responses
        self._budgets = budgets
        self._recorder = recorder

    async def run(self, lease: Lease, account: Account, body: bytes) -> tuple[int, bytes, int]:
        """Return the HTTP status and the JSON of the line's reply, and its reasoning tokens."""
        trace = self._recorder.begin("POST", lease.id)
        trace.is_batch, trace.key_id = True, account.caller.id
        self._recorder.follow(trace, lease.endpoint)
        claim = self._budgets.claim(f"the batches of {account.caller.id}")  # apart from its key's
        context = RequestContext(account, claim, lease.id, _never)
        reasoning_tokens = 0
        try:
            prepared = await self._prepare(lease.endpoint, body, context)
            submission = await self._submitter.admit(context, prepared)
            trace.status, reply = 200, await submission.whole_reply()
            reasoning_tokens = prepared.reply.reasoning_tokens
        except ApiError as error:
            trace.status, reply = error.status, error.json()
            trace.code = error.code or "invalid_request_error"
        except Exception:
            log.exception("A line of %s failed.", lease.id)
            trace.code = "internal_error"
            problem = "Internal error. The server's log has the cause."
            trace.status, reply = 500, ApiError(problem, status=500, code="internal_error").json()
        finally:
            claim.release()
            self._recorder.end(trace, "POST", lease.endpoint, lease.endpoint)
        return trace.status, reply, reasoning_tokens

    async def _prepare(
        self, endpoint: str, data: bytes, context: RequestContext
    ) -> PreparedRequest:
        model = self._submitter.model
        if endpoint == "/v1/completions":
            body = await decode_body(data, CompletionBody, context.claim)
            return await prepare_completion(model, body, context)
        if endpoint == "/v1/responses":
            given = await decode_body(data, ResponseBody, context.claim)
            return await prepare_response(self._submitter, self._responses, given, context)
        if endpoint == "/v1/embeddings":
            embedded = await decode_body(data, EmbeddingBody, context.claim)
            return await prepare_embeddings(self._submitter, embedded, context)
        if endpoint == "/classify":
            scored = await decode_body(data, ClassifyBody, context.claim)
            return await prepare_classify(self._submitter, scored, context)
        chat = await decode_body(data, ChatBody, context.claim)
        return await prepare_chat(model, self._pipeline, chat, context)


async def _never() -> None:
    """A line has no client that could disconnect."""
    await asyncio.Future()
