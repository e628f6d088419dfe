"""A request, as the scheduler holds it."""

from typing import NamedTuple

from sluice.shared.protocol.messages import BACKGROUND, RequestState, Scores, Submit


class LaneId(NamedTuple):
    """Names the lane of the queue that a request is in."""

    is_batch: bool
    tenant: str


class Request:
    """One choice of a request, with its tokens and blocks. Its lengths, while it has a row:

        | committed KV | KV planned in steps in flight |
        0          computed                         planned ≤ limit - 1

    `tokens` holds committed tokens only. When the scheduler runs ahead, `planned` passes its end:
    those tokens exist on the device alone.
    """

    __slots__ = (
        "attachments", "awaits", "blocks", "cached_tokens", "computed", "gateway",
        "grammar", "handoff", "has_stop_strings", "id", "keys", "lane", "limit", "load_from",
        "marks", "may_publish", "names", "params", "planned", "priority", "probe_from",
        "prompt_length", "published", "resets", "room", "row", "salt", "scores", "serial",
        "snapshot_at", "state", "tail", "tenant", "tokens", "trace", "trail", "window_blocks",
        "window_start",
    )  # fmt: skip

    def __init__(self, submit: Submit) -> None:
        self.id = submit.request
        self.names = submit.names
        self.trace = submit.trace
        self.gateway = submit.gateway
        self.params = submit.params
        self.salt = submit.cache_salt
        self.attachments = submit.attachments
        self.has_stop_strings = submit.has_stop_strings
        self.tenant = submit.tenant
        self.priority = submit.priority
        self.lane = LaneId(submit.priority == BACKGROUND, submit.tenant)
        self.tokens = submit.prompt + submit.output
        self.prompt_length = len(submit.prompt)
        self.handoff = submit.handoff if submit.params.max_tokens > 1 else None
        self.limit = self.prompt_length + (1 if self.handoff else submit.params.max_tokens)
        self.tail: bytes | None = None  # the key of its prompt's partial block, after a handoff
        self.cached_tokens = 0  # of the prompt, when its first token was made
        self.resets = 0
        self.state: RequestState = "queued"  # as its gateway was last told
        self.keys: list[bytes] = []  # of its full blocks
        self.awaits: bytes | None = None  # a key past its hit, whose prefix may be on its way
        # A fetch is tried again only once the device has this many of its blocks.
        self.probe_from = self.load_from = 0
        self.grammar: int | None = None  # the id under which the worker holds it
        # Of the prompt so far. They leave with the first token.
        self.scores = None if submit.params.prompt_logprobs is None else Scores()

        self.row = -1
        self.serial = -1  # -1 unless it is running
        self.blocks: list[int] = []  # of cache group 0
        # Of the groups with a window, from this index on: a block of each, then the next.
        self.window_start = 0
        self.window_blocks: list[int] = []
        self.room = 0  # tokens that the tables of all its groups reach
        self.snapshot_at = 0  # the last line at which its recurrent state has a snapshot
        self.marks: list[int] = []  # the lines ahead at which it is to leave one
        self.trail: list[bytes] = []  # the keys of its latest snapshots, which later ones replace
        self.published = 0  # blocks
        self.may_publish = False  # not if the cache is off, or was cleared while it ran
        self.computed = 0
        self.planned = 0

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def held_blocks(self) -> list[int]:
        return self.blocks + self.window_blocks

    @property
    def num_blocks(self) -> int:
        return len(self.blocks) + len(self.window_blocks)

    @property
    def score_from(self) -> int | None:
        return None if self.scores is None else len(self.scores.logprobs)

    @property
    def skippable(self) -> int:
        """Leading tokens whose logits are not needed, so that their KV may come from a cache."""
        return len(self.tokens) - 1 if self.scores is None else len(self.scores.logprobs)

    def add_scores(self, scores: Scores) -> None:
        assert self.scores is not None
        self.scores.logprobs += scores.logprobs
        self.scores.ranks += scores.ranks
        self.scores.top_logprobs += scores.top_logprobs

    def restart(self) -> None:
        """Forget what came from the last worker: the next may have other weights or blocks."""
        self.keys, self.awaits, self.serial, self.blocks = [], None, -1, []
        self.window_blocks, self.marks, self.trail = [], [], []
        self.probe_from = self.load_from = 0
        if self.scores is not None:
            self.scores = Scores()
