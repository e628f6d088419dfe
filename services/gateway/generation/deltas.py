"""A run of one choice's output, and the packed form in which it waits to be sent.

As Python objects a token takes about 200 bytes, and each of its top logprobs 130. As MessagePack
they take 15 to 30, and 15.
"""

from msgspec import Raw, Struct, msgpack

from sluice.shared.protocol.messages import Extras, Scores, TopLogprobs
from sluice.shared.replay import RouteShape

Block = tuple[str, list[int], list[float], list[Raw], list[int]]

_decode_block = msgpack.Decoder(Block).decode
_decode_top = msgpack.Decoder(TopLogprobs).decode


class VersionSpan(Struct):
    """The weights that made the output's tokens from `start` up to the next span."""

    start: int
    version: str


class ClosedSpan(VersionSpan):
    """A span that also says where the next begins, as on vLLM's and SGLang's token routes."""

    end: int


class RoutedExperts(Struct):
    """The routed experts of a choice's tokens from `start` on: `prefix`, and then `own`."""

    shape: RouteShape
    start: int
    tokens: int
    prefix: bytes
    own: bytearray


class Ending(Struct):
    """Why a choice ended, and which weights made its tokens."""

    reason: str  # stop, length or abort
    matched: int | str | None  # the stop token or the stop string
    weight_versions: list[VersionSpan]
    tokens: int = 0  # of the whole output
    experts: RoutedExperts | None = None
    vector: bytes = b""  # from a pooling model

    def closed_spans(self) -> list[VersionSpan]:
        ends = [*(span.start for span in self.weight_versions[1:]), self.tokens]
        pairs = zip(self.weight_versions, ends, strict=False)
        return [ClosedSpan(span.start, span.version, end) for span, end in pairs]


class OutputDelta(Struct):
    """A run of one choice's output. The four lists after `texts` have one item a token."""

    index: int
    texts: list[str] = []  # to be joined
    tokens: list[int] = []
    logprobs: list[float] = []
    top_logprobs: list[TopLogprobs] = []  # empty if none were asked for. Read each by `top_of`
    offsets: list[int] = []  # where each token starts in the whole output's text
    cached_tokens: int = 0
    prompt_scores: Scores | None = None
    ending: Ending | None = None
    blocks: list[bytes] | None = None  # packed output, which comes before what the lists hold
    packed_tokens: int = 0
    masks: list[Extras] = []  # of all its tokens, if they were asked for. They are never packed
    extra_bytes: int = 0  # of those, and of the ending's experts

    def pack(self, *, with_logprobs: bool) -> int:
        """Move what the lists hold into a new block. Return its size in bytes."""
        scores = (self.logprobs, self.top_logprobs, self.offsets) if with_logprobs else ((),) * 3
        # Copied, since the encoder's own result keeps the spare room that it grew by.
        block = bytes(memoryview(msgpack.encode(("".join(self.texts), self.tokens, *scores))))
        self.blocks = self.blocks or []
        self.blocks.append(block)
        self.packed_tokens += len(self.tokens)
        self.texts, self.tokens, self.logprobs, self.top_logprobs, self.offsets = [], [], [], [], []
        return len(block)

    def unpacked(self) -> "OutputDelta":
        """Return this delta with all of its output in its lists."""
        if not self.blocks:
            return self
        whole = OutputDelta(self.index, [], [], [], [], [], self.cached_tokens, self.prompt_scores)
        whole.ending, whole.masks, whole.extra_bytes = self.ending, self.masks, self.extra_bytes
        rest = ("".join(self.texts), self.tokens, self.logprobs, self.top_logprobs, self.offsets)
        for block in [*self.blocks, None]:
            text, tokens, logprobs, top, offsets = _decode_block(block) if block else rest
            whole.texts.append(text)
            whole.tokens += tokens
            whole.logprobs += logprobs
            whole.top_logprobs += top  # type: ignore[arg-type]
            whole.offsets += offsets
        return whole


def top_of(position: TopLogprobs | Raw) -> TopLogprobs:
    """One position's top logprobs, which may still be packed."""
    return _decode_top(position) if isinstance(position, Raw) else position
