"""The one path from a Job to the scheduler, which every generation route takes."""

from starlette.requests import Request

from sluice.services.gateway.generation.footprint import Footprint
from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.generation.response import GenerationResponse
from sluice.services.gateway.generation.sse import Sweeper
from sluice.services.gateway.generation.tracing import Inference
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.budgets import CLAIM, is_batch_line
from sluice.services.gateway.http.errors import ApiError
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.routing.router import Router
from sluice.services.gateway.tenants.account import admit
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import Submit


class Submitter:
    def __init__(self, model: ServedModel, router: Router) -> None:
        self.model = model
        self._router = router
        self._sweeper = Sweeper()

    @property
    def max_model_len(self) -> int:
        lengths = [s.capacity.max_model_len for s in self._router.fleet.members if s.capacity]
        return min(lengths, default=self.model.context_length)

    async def start(self, request: Request, job: Job, reply: Reply) -> GenerationResponse:
        """The router places each choice when the response begins."""
        _check_size(job)
        scope, header = request.scope, request.headers.get("x-request-id", "")
        footprint = Footprint(job, reply, scope.get(CLAIM), in_batch=is_batch_line(scope))
        await self._router.wait_for_replica()
        resolved = self.model.sampling.resolve(job, self._router.admit())
        resolved = footprint.admit(resolved, [reply.id, header])
        # After the refusals above, which cost a key no tokens.
        bill = await admit(request, job, reply, resolved)

        submits = []
        for index, params in enumerate(resolved):
            prompt = index // job.options.n
            submit = Submit(
                f"{reply.id}-{index}",
                self._router.link.gateway,
                job.prompts[prompt],
                params,
                job.cache_salt,
                job.priority,
                tuple(filter(None, (reply.id, header, job.names[prompt] if job.names else ""))),
                tenant=job.tenant,
            )
            submits.append(submit)
        group = RequestOutput(job, job.token_bytes or self._token_bytes(job), footprint.hold)
        Inference(self._router.meter, self.model, job, reply.id).watch(submits, group)
        if bill:
            bill.follow(group)
        return GenerationResponse(self._router, None, submits, group, reply, self._sweeper)

    def _token_bytes(self, job: Job) -> list[bytes]:
        vocabulary = self.model.tokenizer.vocabulary
        hidden = job.options.skip_special_tokens
        return vocabulary.bytes_without_special if hidden else vocabulary.token_bytes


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
