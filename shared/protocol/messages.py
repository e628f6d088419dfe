"""Everything that crosses Redis, as msgspec structs.

    gateway ── Submit, Abort ──▶ scheduler ── Reset, Plan ──────────▶ worker
    gateway ◀──── Output ─────── scheduler ◀── Ready, Result, Fault ── worker

Each arrow is a Redis list. A step costs one message each way and one to each gateway, never one a
token. The messages of `attachments.py` keep the worker's grammars, adapters and images.
"""

from copy import copy
from itertools import pairwise
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sluice.shared.protocol.attachments import (
    Advance,
    Attachment,
    AttachmentKind,
    Content,
    Load,
    Loaded,
    TileWork,
    Unload,
    Wanted,
)
from sluice.shared.protocol.control import Adapter, CheckpointId, MemoryTag, Prepared, Weights
from sluice.shared.protocol.transfers import (
    Offer,
    PoolHandle,
    Release,
    Released,
    Transferred,
    Way,
)
from sluice.shared.protocol.version import PROTOCOL_VERSION
from sluice.shared.speculation import StepCosts

MAX_STOP_IDS = 16
MAX_TOP_LOGPROBS = 128
MAX_LOGIT_BIAS = 1024
MAX_LOGPROB_IDS = 256
MAX_TOKENS_BEFORE_THINKING = 8  # a start marker later in a reply opens no reasoning
MAX_STEPS_AHEAD = 4  # plans that have been sent and have no result yet

FinishReason = Literal["stop", "length", "abort", "error"]
ErrorCode = Literal[
    "invalid_grammar", "invalid_image", "adapter_lost", "no_token_allowed", "non_finite_logits"
]
LogprobsMode = Literal["raw_logprobs", "temperature_logprobs", "processed_logprobs"]
Role = Literal["mixed", "prefill", "decode"]
RequestState = Literal[
    "queued", "preempted", "no_worker", "grammar", "prefix", "paused", "asleep", "fetching",
    "loading", "handoff", "prefill", "decode",
]  # fmt: skip
TopLogprobs = list[tuple[int, float]]  # (token, logprob), best first or as asked for


class ThinkingBudget(Struct, frozen=True, array_like=True):
    """How many tokens a reply's reasoning may take, before its end marker is forced."""

    tokens: int
    start: tuple[int, ...]  # empty if the prompt has opened the reasoning
    end: tuple[int, ...]

    @property
    def opens_within(self) -> int:
        return MAX_TOKENS_BEFORE_THINKING + len(self.start) if self.start else 0


class TokenRules(Struct, frozen=True, array_like=True):
    """Which tokens a choice may draw, besides what its grammar says."""

    allowed: tuple[int, ...] = ()  # empty: all
    banned: tuple[tuple[int, ...], ...] = ()  # sequences that the output may not complete
    thinking: ThinkingBudget | None = None

    @property
    def size(self) -> int:
        """How many token ids it lists."""
        return len(self.allowed) + sum(map(len, self.banned))


class ChoiceParams(Struct, frozen=True, array_like=True):
    """How to draw one choice's tokens. The gateway has applied defaults and checked every value."""

    max_tokens: int  # at least 1
    temperature: float = 0.0  # 0 is greedy; otherwise at least 1e-5
    top_k: int = 0  # 0 is off; otherwise below the vocabulary size
    top_p: float = 1.0
    seed: int = 0  # a signed 64-bit integer
    choice: int = 0  # with the seed and the position, picks the random numbers of a draw
    stop_ids: tuple[int, ...] = ()  # EOS ids included; at most MAX_STOP_IDS
    top_logprobs: int = 0  # at most MAX_TOP_LOGPROBS
    logprobs_mode: LogprobsMode = "raw_logprobs"
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # above 0; covers the prompt and the output
    presence_penalty: float = 0.0  # these two cover the output alone
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # distinct ids; at most MAX_LOGIT_BIAS
    min_tokens: int = 0  # no stop id is drawn before the output has this many tokens
    prompt_logprobs: int | None = None  # score the prompt, with this many top logprobs a token
    grammar: str | None = None  # in llguidance's own form; the gateway has compiled it once
    rules: TokenRules | None = None
    # Reported after the drawn token, in place of the top logprobs. At most MAX_LOGPROB_IDS.
    logprob_ids: tuple[int, ...] = ()
    sampling_mask: bool = False  # report the ids that each token was drawn from
    routed_from: int | None = None  # report routed experts, from this position of the prompt on

    @property
    def has_penalties(self) -> bool:
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return penalties != (1, 0, 0)

    def adjusted_tokens(self, has_grammar: bool) -> int:
        """How many of the output's first tokens are drawn from adjusted logits.

        A grammar, rules, a bias, a penalty or min_tokens adjust them.
        """
        if has_grammar or self.logit_bias or self.has_penalties:
            return self.max_tokens
        held_back = self.min_tokens if self.stop_ids else 0
        if (rules := self.rules) is None:
            return held_back
        if rules.allowed or rules.banned or (budget := rules.thinking) is None:
            return self.max_tokens
        return max(held_back, budget.opens_within + budget.tokens + len(budget.end))


# Gateway to scheduler

BACKGROUND = 2**63  # the priority of Batch API requests: behind any that a client can ask for


class Submit(Struct, tag=True, array_like=True):
    """One choice of a request, sent to the scheduler of the replica that is to run it."""

    request: str  # unique over all gateways, and new with each attempt
    gateway: str
    prompt: list[int]
    params: ChoiceParams
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    names: tuple[str, ...] = ()  # what its client calls it, for AbortNamed; they need not be unique
    instance: str = ""  # of the scheduler that it is meant for. Any other ignores it
    attempt: int = 0
    output: list[int] = []  # what earlier attempts delivered
    accepted_at: int | None = None  # the control revision under which an earlier one was accepted
    handoff: Way | None = None  # make the first token only, and then an Offer
    offer: Offer | None = None
    trace: str = ""  # the traceparent of this attempt, if it is traced
    tenant: str = ""  # the id of its API key. Tenants take turns, and `priority` holds within one
    attachments: tuple[Attachment, ...] = ()  # in the order of their starts
    has_stop_strings: bool = False  # so its reply may end some tokens before its Abort


class Abort(Struct, tag=True, array_like=True):
    """Ends a request, with no answer. Aborting one that has ended does nothing."""

    request: str


class AbortNamed(Struct, tag=True, array_like=True):
    """An admin's abort: the requests end with their partial output, and the call gets a count."""

    call: str
    names: list[str] | None  # None: all


class Nudge(Struct, tag=True, array_like=True):
    """Says that a Redis key which the reader follows has changed, so that it reads it now."""


# Scheduler to gateway


class Scores(Struct, array_like=True):
    """The model's own logprobs of consecutive prompt tokens. A prompt's first token has none."""

    logprobs: list[float] = []
    ranks: list[int] = []  # 1 is the likeliest token
    top_logprobs: list[TopLogprobs] = []  # empty if the request asked for none


class Extras(Struct, array_like=True, gc=False):
    """What comes with a token and is no token. `shared/replay.py` has the forms of the bytes."""

    mask: bytes = b""
    mask_logprob: float = 0.0  # the token's, among those of its mask
    # The routed experts of the position before the token; with an output's first, of its prompt.
    experts: bytes = b""
    # Those of the prompt's cached start, which come before `experts`. Requests often share them, so
    # on the wire this is an index into the message's `prefixes`.
    prefix: bytes | int = b""
    vector: bytes = b""  # a pooling model's embedding or scores of the prompt, in float32


class Delta(Struct, array_like=True, gc=False):
    """What one step added to one request. A stop token is included."""

    request: str
    position: int  # of the first of these tokens, counted within the output
    tokens: list[int]
    logprobs: list[float]  # in the request's mode; always finite
    top_logprobs: list[TopLogprobs] | None  # one list a token, if the request asked for any
    cached_tokens: int  # prompt tokens that came from the prefix cache
    finish: FinishReason | None = None
    error: str | None = None  # set when finish is "error"
    prompt_scores: Scores | None = None  # with the first token, if the request asked for them
    weight_version: str = ""  # of the weights that made these tokens
    code: ErrorCode | None = None  # of the error
    extras: list[Extras] | None = None  # one a token


class Refusal(Struct, array_like=True):
    """Why a scheduler did not accept a Submit."""

    request: str
    reason: Literal["queue_full", "too_long", "not_ready", "asleep"]
    message: str


class Output(Struct, array_like=True):
    """All that a scheduler has to tell one gateway since its last turn.

    A Submit is accepted or refused once. An accepted one ends in a finish or an Offer.
    """

    accepted: list[str] = []
    refused: list[Refusal] = []
    deltas: list[Delta] = []
    offers: list[Offer] = []
    revision: int = 0  # of the control state under which those were accepted
    # What requests do from now on. An accepted one is "queued", and a token means "decode".
    states: list[tuple[str, RequestState]] = []
    prefixes: list[bytes] = []  # see `Extras`
    wanted: list[Wanted] = []


# Scheduler to worker


class Reset(Struct, tag=True, array_like=True):
    """Start an incarnation: forget every row, answer Ready, and expect step 0.

    Before it answers, the worker takes on these weights, and gives back or takes device memory.
    """

    incarnation: str
    weights: Weights | None = None  # None: keep those that it has
    asleep: tuple[MemoryTag, ...] = ()
    sleep_level: int = 1
    keep_rows: bool = False  # only the weights change: the incarnation goes on, with its KV


class StageWeights(Struct, tag=True, array_like=True):
    """Check and load a checkpoint off the step loop, in place of the last; answer WeightsStaged."""

    operation: str
    source: str | None  # None: only drop what was staged, and do not answer


class KeepAdapters(Struct, tag=True, array_like=True):
    """Keep private copies of these adapters. With `stage`, make one more; answer WeightsStaged."""

    adapters: list[Adapter]  # that have names
    in_use: list[str]  # the digests of those that requests have
    operation: str = ""
    stage: str | None = None


class Admit(Struct, array_like=True):
    """Gives a request a row: all that the worker must know of it."""

    row: int
    serial: int  # tells this use of the row from earlier ones whose results are still on the way
    tokens: list[int]  # the prompt, and the output so far if the request was preempted
    cached: int  # tokens whose KV is already in `blocks`
    limit: int  # the row finishes at this many tokens
    blocks: list[int]  # of cache group 0, whose layers keep every token
    params: ChoiceParams  # without the grammar's text
    prompt_length: int
    grammar: int | None = None  # one that has been Loaded
    score_from: int | None = None  # the first position whose next token, in the prompt, is unscored
    # The tables of the groups with a window, from this index on: a block of each, then the next.
    window_start: int = 0
    window_blocks: list[int] = []
    snapshot: list[int] = []  # the blocks that have its recurrent state after `cached` tokens
    repeats: int = 0  # on the wire: so many first tokens are left out, as the last Admit has them
    # Each with the id that it is loaded under, or None if it ends within `cached`.
    attachments: list[tuple[Attachment, int | None]] = []
    scope: bytes = b""  # a hash of its API key and salt, within which drafts may be shared


class Plan(Struct, tag=True, array_like=True):
    """One step, as changes to the worker's rows: snapshots, releases, admissions, growth, runs."""

    incarnation: str
    step: int
    release: list[int] = []
    admit: list[Admit] = []
    grow: list[tuple[int, int]] = []  # (row, block): append the block to the row's table 0
    rows: list[int] = []  # the rows to run...
    counts: list[int] = []  # ...and at most how many tokens of each
    after_idle: bool = False  # the replica had no request since the last plan: no starvation
    rewind: list[tuple[int, int]] = []  # (row, drafts that it ran in vain); precedes the runs
    slide: list[tuple[int, list[int]]] = []  # (row, blocks to append, as in `Admit.window_blocks`)
    snapshots: list[tuple[int, list[int]]] = []  # (row, the blocks to copy its recurrent state to)
    draft_depth: int = 0  # drafts to make for each row that draws, which the next step may run
    encode: list[tuple[int, float]] = []  # (image, the share of its encoding to be done by now)

    def __post_init__(self) -> None:
        for last, admit in pairwise(self.admit):
            if admit.repeats:
                admit.tokens, admit.repeats = last.tokens[: admit.repeats] + admit.tokens, 0

    def packed(self) -> "Plan":
        """Make a copy to encode, in which a group's common prefix comes only once."""
        plan = copy(self)
        plan.admit = self.admit[:1]
        for last, admit in pairwise(self.admit):
            count = min(admit.cached, len(last.tokens))
            if count and admit.tokens[:count] == last.tokens[:count]:
                admit = replace(admit, tokens=admit.tokens[count:], repeats=count)
            plan.admit.append(admit)
        return plan


# Worker to scheduler


class Capacity(Struct, frozen=True):
    """What a worker can hold. It knows the device, so it decides, and the other services follow."""

    max_model_len: int
    max_rows: int
    max_step_tokens: int
    block_size: int
    num_blocks: int  # usable blocks, numbered from 1; block 0 is the null block
    max_drafts: int = 0  # of a row in a step
    max_draws: int = 0  # tokens of a step with drafts
    free_step_tokens: int = 0  # a step of this many takes little longer than a step of one
    ranks: int = 1
    dtype: str = "float32"  # that it computes in
    quantization: str | None = None
    has_full_group: bool = True  # cache group 0, of the layers that keep every token
    window_groups: int = 0
    window: int = 0  # in tokens
    grid: int = 0  # positions between the lines at which recurrent state stands, if there is any
    snapshot_blocks: int = 0
    pools_every_token: bool = False  # so no prefix may come from a cache
    max_adapters: int = 0  # loaded at once
    image_room: int = 0  # for loaded images, in the units of their `size`
    image_work: TileWork = TileWork()  # in prompt tokens that take as long
    # Above 0, an image has at most so many tokens, and no chunk may end inside one.
    whole_image_tokens: int = 0
    step_costs: StepCosts = StepCosts()

    def room_for(self, kind: AttachmentKind) -> int:
        return self.max_adapters if kind == "adapter" else self.image_room

    @property
    def window_blocks(self) -> int:
        """The most blocks of a windowed group that one token, or one whole image, reads."""
        return -(-(self.window - 1 + self.whole_image_tokens) // self.block_size) + 1

    def blocks_for(self, tokens: int) -> int:
        """The blocks that a request must hold to compute its token number `tokens`."""
        length = -(-tokens // self.block_size)
        return length * self.has_full_group + min(length, self.window_blocks) * self.window_groups

    @property
    def max_request_tokens(self) -> int:
        """The longest prompt plus output that could finish alone, even starting from a snapshot."""
        blocks = max(self.num_blocks - self.snapshot_blocks, 0)
        length = blocks // (self.has_full_group + self.window_groups)
        if self.window_groups and length >= self.window_blocks:
            if not self.has_full_group:
                return self.max_model_len
            length = blocks - self.window_groups * self.window_blocks
        return min(self.max_model_len, length * self.block_size)


class Ready(Struct, tag=True, array_like=True):
    """The worker's answer to a Reset: what it can hold, and which weights it has."""

    incarnation: str
    capacity: Capacity
    cache_layout: str
    weights_digest: str
    pool: PoolHandle | None = None  # None while it sleeps, or where memory cannot be shared
    wake_error: str | None = None  # why it sleeps on, though it was told to wake
    pid: int | None = None
    model: str = ""  # its config's fingerprint
    deterministic: bool = False


class WeightsStaged(Struct, tag=True, array_like=True):
    """The worker's answer to a StageWeights or a KeepAdapters."""

    prepared: Prepared


class Result(Struct, tag=True, array_like=True):
    """The tokens of one step, as parallel lists. A row appears once for each token that it made."""

    incarnation: str
    step: int
    rows: list[int] = []
    serials: list[int] = []
    tokens: list[int] = []
    logprobs: list[float] = []
    finishes: list[FinishReason | None] = []
    top_logprobs: dict[int, TopLogprobs] = {}  # by index into the lists above
    errors: dict[int, str] = {}  # likewise: that token is void, and its request fails
    scores: list[tuple[int, int, Scores]] = []  # (row, serial, its prompt's next scores)
    gpu_time: float = 0.0
    starved_time: float = 0.0  # the device stood idle this long before the step, with work to do
    ended_at: float = 0.0  # on the worker's wall clock
    guessed: list[int] = []  # rows whose first draft was right, whether or not they ran it
    non_finite: list[tuple[int, int]] = []  # (row, serial): its logits held a NaN or an infinity
    extras: list[Extras] = []  # one a token, if any of the step's rows asked for some
    prefixes: list[bytes] = []


class Fault(Struct, tag=True, array_like=True):
    """The worker refused a plan, and runs nothing more until the next Reset."""

    message: str


class WorkerBeat(Struct, frozen=True):
    """A worker's heartbeat, from the moment that it can take plans."""

    process: str
    presence: str  # a channel; see presence.py
    losses: int = 0  # how often it has lost Redis, and perhaps a message with it
    leaving: bool = False
    checkpoint: CheckpointId | None = None  # the MODEL that it was started on
    protocol: int = PROTOCOL_VERSION


FromWorker = Ready | WeightsStaged | Loaded | Result | Fault
ToScheduler = Submit | Abort | AbortNamed | Nudge | Transferred | Release | Released | FromWorker
ToWorker = Reset | StageWeights | KeepAdapters | Load | Content | Advance | Unload | Plan
