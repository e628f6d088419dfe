"""How much of the gateway's memory a job can take, worked out and checked before it is submitted.

The costs below are bytes of CPython's, measured by `python -m benchmarks.gateway memory`.
"""

from msgspec.structs import replace

from sluice.services.gateway.generation.extras import extra_token_bytes
from sluice.services.gateway.generation.output import loose_token_bytes, tokens_a_block
from sluice.services.gateway.generation.reply import Reply
from sluice.services.gateway.http import limits
from sluice.services.gateway.http.budgets import GROWING_MEMORY, Claim
from sluice.services.gateway.http.errors import ApiError, reply_too_large
from sluice.services.gateway.inputs.job import Job
from sluice.shared.protocol.messages import ChoiceParams

CHOICE = 6000  # its RoutedRequest, its timer, its Submit and the like
PROMPT_TOKEN = 48
SCORED_TOKEN = 144  # a scored prompt's token, without its top logprobs
WRITTEN_TOKEN = 300  # of the one choice that is being written
KEPT_TOKEN = 5  # every token's id is kept, for another attempt to go on from
BLOCK = 64
# As MessagePack. A token has its id and a usual text; a logprob, its token's offset too.
PACKED_ID, PACKED_TOKEN, PACKED_LOGPROB, PACKED_BIAS = 5, 11, 15, 14
SENT_COPIES, RECEIVED_COPIES = 4, 3  # of a message, on its way to or from Redis
# As JSON. A logprob of chat's, which has the most, and one of SGLang's.
JSON_TOKEN, JSON_LOGPROB, JSON_ENTRY = 16, 90, 40
MIN_OPEN_ENDED_TOKENS = 1024  # a job with no max_tokens is refused sooner than cut shorter


class Footprint:
    """Refuses a job that could pass the limit on a request, and claims memory for one that fits."""

    def __init__(self, job: Job, reply: Reply, claim: Claim, *, in_batch: bool) -> None:
        self._job = job
        self._claim = claim
        self._most_json = reply.most_bytes or (limits.MAX_BATCH_REPLY_BYTES if in_batch else None)
        self._in_batch = in_batch
        self._repeats_output = job.stream and reply.repeats_output
        self._logprobs = 0 if job.top_logprobs is None else 1 + job.top_logprobs  # of a token
        n, prompt_tokens = job.options.n, sum(map(len, job.prompts))
        scored = 0 if job.prompt_top_logprobs is None else 1 + job.prompt_top_logprobs
        entries = prompt_tokens * scored * (n if reply.repeats_scores else 1)
        self._check_prompt_logprobs(entries)
        check_echo(reply.echoed_characters)
        self._prompt_json = entries * JSON_LOGPROB + reply.echoed_characters
        # What it holds whatever its output. The claim has the parsed body, which may hold the ids.
        # It has the images too.
        self._base = max(claim.bytes, prompt_tokens * PROMPT_TOKEN)
        self._base += job.choices * CHOICE + reply.echoed_characters
        if scored:  # in a stream each choice gets the scores, and otherwise each prompt
            each = SCORED_TOKEN + scored * PACKED_LOGPROB * RECEIVED_COPIES
            self._base += prompt_tokens * (n if job.stream else 1) * each
            self._base += max(map(len, job.prompts)) * WRITTEN_TOKEN
        if routes := job.routes:
            experts = n * sum(map(routes.prompt_bytes, job.prompts))
            self._base += experts
            self._prompt_json += experts * 4 // 3
        self._room = 0  # for output that waits to be sent
        self._longest = 0  # of the choices' max_tokens

    def admit(self, params: list[ChoiceParams], names: list[str]) -> list[ChoiceParams]:
        """Return each choice's parameters, with a max_tokens that fits if the job gave none.

        `names` are the strings, other than the job's own, that each choice's Submit will carry.
        """
        job, wanted = self._job, [one.max_tokens for one in params]
        submitted = self._base + self._submitted(params[0], names) * SENT_COPIES
        if submitted > limits.MAX_REQUEST_BYTES:
            raise self._too_large("n" if job.options.n > 1 else job.prompt_field, submitted)
        if self._excess(wanted) > 0:
            most = self._most_tokens(wanted)
            least = max(MIN_OPEN_ENDED_TOKENS, job.options.min_tokens)
            if job.options.max_tokens is not None or most < least:
                raise self._too_long(most)
            wanted = [min(tokens, most) for tokens in wanted]
            params = [replace(one, max_tokens=min(one.max_tokens, most)) for one in params]
        self._base += self._loose(wanted)
        self._longest = max(wanted)
        self._room = limits.MAX_REQUEST_BYTES - self._base - sum(wanted) * KEPT_TOKEN
        self._claim.raise_to(max(self._base, submitted))
        return params

    def hold(self, size: int) -> None:
        """Raise unless the job may keep `size` bytes of output. Tokens can be longer than usual."""
        if size > self._room:
            if self._job.stream and not self._repeats_output:
                problem = f"The client fell over {self._room} bytes behind the stream."
                raise ApiError(problem, status=408, code="slow_reader")
            raise reply_too_large(f"The output passed {self._room} bytes.", None)
        unpacked = min(size // PACKED_TOKEN, self._longest) * WRITTEN_TOKEN
        self._claim.raise_to(self._base + size + unpacked, GROWING_MEMORY)

    def _submitted(self, params: ChoiceParams, names: list[str]) -> int:
        """The bytes of the job's Submits, as MessagePack."""
        job = self._job
        strings = [*names, job.cache_salt, job.grammar or "", max(job.names or [""], key=_size)]
        each = sum(map(_size, strings)) + len(params.logit_bias) * PACKED_BIAS
        each += (len(params.logprob_ids) + (params.rules.size if params.rules else 0)) * PACKED_ID
        return job.choices * each + job.options.n * sum(map(len, job.prompts)) * PACKED_ID

    def _loose(self, wanted: list[int]) -> int:
        """The bytes of each choice's newest output, which is not packed yet."""
        block = tokens_a_block(self._job)
        return sum(min(tokens, block) for tokens in wanted) * loose_token_bytes(self._job)

    def _excess(self, wanted: list[int]) -> int:
        """By how many bytes the job passes a limit, if its choices make this many tokens."""
        job, tokens = self._job, sum(wanted)
        size = self._base + self._loose(wanted) + tokens * KEPT_TOKEN
        if self._repeats_output:
            size += tokens * (JSON_TOKEN + self._logprobs * JSON_ENTRY)
        elif not job.stream:
            each = PACKED_TOKEN + self._logprobs * PACKED_LOGPROB + BLOCK / tokens_a_block(job)
            size += int(tokens * each) + max(wanted) * WRITTEN_TOKEN
        extras = extra_token_bytes(job)
        if not job.stream or self._repeats_output:
            size += tokens * extras
        elif job.routes:  # a stream keeps them to its end
            size += tokens * job.routes.shape.nbytes
        excess = size - limits.MAX_REQUEST_BYTES
        if self._most_json:  # its reply is kept whole
            json = self._prompt_json + tokens * (JSON_TOKEN + self._logprobs * JSON_LOGPROB)
            return max(excess, json + tokens * extras * 4 // 3 - self._most_json)
        return excess

    def _most_tokens(self, wanted: list[int]) -> int:
        """The largest max_tokens with which the job fits."""
        fits, fails = 0, max(wanted)
        while fails - fits > 1:
            middle = (fits + fails) // 2
            if self._excess([min(tokens, middle) for tokens in wanted]) > 0:
                fails = middle
            else:
                fits = middle
        return fits

    def _check_prompt_logprobs(self, entries: int) -> None:
        if entries > limits.MAX_PROMPT_LOGPROBS:
            problem = (
                f"The reply would hold {entries} logprobs of prompt tokens; "
                f"the most is {limits.MAX_PROMPT_LOGPROBS}."
            )
            raise reply_too_large(problem, "n" if self._job.options.n > 1 else "prompt_logprobs")

    def _too_large(self, field: str, size: int) -> ApiError:
        problem = (
            f"With its prompts, their scores and what each choice carries, the request would take "
            f"{size} bytes of the gateway's memory; the most is {limits.MAX_REQUEST_BYTES}."
        )
        return reply_too_large(problem, field)

    def _too_long(self, most: int) -> ApiError:
        job = self._job
        field = job.options.json_name("max_tokens")
        limit = f"{limits.MAX_REQUEST_BYTES} bytes of the gateway's memory"
        if self._most_json:
            limit = f"{self._most_json} bytes{', in a batch' if self._in_batch else ''}"
        each = f"{self._logprobs} logprobs"
        each += f", {job.masks.usual_ids} ids of a sampling mask" if job.masks else ""
        each += f", {job.routes.shape.nbytes} bytes of routed experts" if job.routes else ""
        problem = (
            f"The reply could take over {limit}. With {job.choices} choices and {each} a token, "
            f"{field} may be at most {most}."
        )
        return reply_too_large(problem, field)


def check_echo(characters: int) -> None:
    if characters > limits.MAX_ECHOED_CHARACTERS:
        problem = (
            f"The choices would echo {characters} characters; "
            f"the most is {limits.MAX_ECHOED_CHARACTERS}."
        )
        raise reply_too_large(problem, "echo")


def _size(text: str) -> int:
    return len(text.encode())
