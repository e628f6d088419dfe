"""The one path from a Job to the scheduler, which every generation route takes."""

from dataclasses import dataclass

from starlette.responses import Response

from sluice.services.gateway.generation.billing import Bill
from sluice.services.gateway.generation.context import RequestContext
from sluice.services.gateway.generation.footprint import Footprint
from sluice.services.gateway.generation.output import JobOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.generation.response import GenerationResponse
from sluice.services.gateway.generation.sse import Sweeper
from sluice.services.gateway.generation.submission import ReplyWriter, Submission
from sluice.services.gateway.generation.tracing import GenerationSpan
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.telemetry.choice_observer import TokenMeter
from sluice.services.gateway.text.served_model import ServedModel
from sluice.services.gateway.text.token_rules import token_rules
from sluice.shared.protocol.messages import BACKGROUND, ChoiceParams, Submit


@dataclass(slots=True)
class PreparedRequest:
    """What an API makes of a body: the job to run, and the reply that will write its output."""

    job: Job
    reply: Reply
    writer: ReplyWriter | None = None


class Submitter:
    """Admits prepared requests: it checks their size, claims their memory and charges their key."""

    def __init__(self, model: ServedModel, router: Router, meter: TokenMeter) -> None:
        self.model = model
        self._router = router
        self._meter = meter
        self._sweeper = Sweeper()

    async def respond(self, context: RequestContext, prepared: PreparedRequest) -> Response:
        """Admit an HTTP request, and return the response that runs it."""
        return GenerationResponse(await self.admit(context, prepared), self._sweeper)

    async def admit(self, context: RequestContext, prepared: PreparedRequest) -> Submission:
        """Return the request, ready to run, or raise the ApiError that refuses it."""
        job, reply, account = prepared.job, prepared.reply, context.account
        if self.model.pooling and not job.vector_width:
            raise self.model.wrong_route()
        _check_size(job)
        footprint = Footprint(job, reply, context.claim, in_batch=account.in_batch)
        rules = await token_rules(self.model, job, context.tenant)
        await self._router.wait_for_replica()
        resolved = self.model.sampling.resolve(job, self._router.admit(), rules)
        resolved = footprint.admit(resolved, [reply.id, context.name])
        # After the refusals above, which cost a key no tokens.
        bill = Bill(account, job, reply, resolved)
        await bill.take_prompts()
        account.choices = job.choices

        submits = self._submits(context, job, reply.id, resolved)
        output = JobOutput(job, token_bytes_of(job, self.model), footprint.hold)
        observers = GenerationSpan(self._meter, self.model, job, reply.id).observers(submits)
        bill.follow(output, observers)
        return Submission(
            self._router, self._meter, submits, observers, output, reply, prepared.writer,
            job.contents,
        )  # fmt: skip

    def _submits(
        self, context: RequestContext, job: Job, id: str, resolved: list[ChoiceParams]
    ) -> list[Submit]:
        """Make the message that asks a scheduler for each choice."""
        salt = context.account.caller.salt + job.cache_salt
        priority = BACKGROUND if context.account.in_batch else job.priority
        submits = []
        for index, params in enumerate(resolved):
            prompt = index // job.options.n
            names = id, context.name, job.names[prompt] if job.names else ""
            submit = Submit(
                f"{id}-{index}",
                self._router.gateway,
                job.prompts[prompt],
                params,
                salt,
                priority,
                tuple(filter(None, names)),
                tenant=context.tenant,
                attachments=job.attachments_of(prompt),
                has_stop_strings=bool(job.options.stop),
            )
            submits.append(submit)
        return submits


def token_bytes_of(job: Job, model: ServedModel) -> list[bytes]:
    """The text that each token has in a job's output."""
    vocabulary = model.tokenizer.vocabulary
    hidden = job.options.skip_special_tokens
    usual = vocabulary.bytes_without_special if hidden else vocabulary.token_bytes
    return job.token_bytes or usual


def _check_size(job: Job) -> None:
    n = job.options.n
    for what, size, limit in (
        ("choices", job.choices, limits.MAX_CHOICES),
        ("prompt tokens", n * sum(map(len, job.prompts)), limits.MAX_SUBMITTED_TOKENS),
        ("bytes of grammar", job.choices * len(job.grammar or ""), limits.MAX_SUBMITTED_GRAMMAR),
    ):
        if size > limit:
            raise ApiError(
                f"With `n`, the request has {size} {what} in all; the most is {limit}. Split it.",
                "n" if n > 1 else job.prompt_field,
            )
