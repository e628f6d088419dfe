"""A request, as the scheduler holds it."""

from sluice.shared.messages import Submit


class Request:
    """Its lengths, while it has a row:

        | committed KV | KV planned in steps in flight |
        0          computed                         planned ≤ limit - 1

    `tokens` holds committed tokens only. When the scheduler runs ahead, `planned` passes its end:
    those tokens exist on the device alone.
    """

    __slots__ = (
        "awaits", "blocks", "cached_tokens", "computed", "gateway", "id", "keys", "limit", "params",
        "planned", "prompt_length", "published", "resets", "row", "salt", "serial", "tokens",
    )  # fmt: skip

    def __init__(self, submit: Submit) -> None:
        self.id = submit.request
        self.gateway = submit.gateway
        self.params = submit.params
        self.salt = submit.cache_salt
        self.tokens = list(submit.prompt)
        self.prompt_length = len(submit.prompt)
        self.limit = self.prompt_length + submit.params.max_tokens
        self.cached_tokens = 0  # of the prompt, when its first token was made
        self.resets = 0
        self.keys: list[bytes] = []  # of its full blocks
        self.awaits: bytes | None = None  # a block that another request is about to publish

        self.row = -1
        self.serial = -1  # -1 unless it is running
        self.blocks: list[int] = []
        self.published = 0  # blocks
        self.computed = 0
        self.planned = 0

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.prompt_length
