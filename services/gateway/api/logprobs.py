"""Logprobs in their three shapes: completions', chat's, and vLLM's for a prompt."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import cast

from msgspec import Raw, Struct
from msgspec.json import encode

from sluice.services.gateway.generation.deltas import OutputDelta, top_of
from sluice.services.gateway.http.lazy_json import ITEMS_A_PART, LazyJson, array_parts, lazy_array
from sluice.services.gateway.text.detokenizer import Detokenizer
from sluice.services.gateway.text.vocabulary import Vocabulary, label_by_id
from sluice.shared.protocol.messages import Scores, TopLogprobs

Scored = tuple[int, float, TopLogprobs]  # a token, its logprob, and the best at its position


class TextLogprobs(Struct):
    """A completion's logprobs: each list has one item a token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TopLogprob(Struct, gc=False):
    """A token and its logprob."""

    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenLogprob(TopLogprob, gc=False):
    """A generated token's logprob, with the most likely tokens at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    """A chat reply's logprobs, one item a token."""

    content: list[TokenLogprob]


class RankedLogprob(Struct, gc=False):
    """A token's logprob and rank at one position of a prompt."""

    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]  # by token id; the prompt's own is first


class LogprobWriter:
    """Shapes logprobs for a reply. For a prompt or long output they are lazy, and encode once."""

    def __init__(self, vocabulary: Vocabulary, *, as_ids: bool, with_ids: bool = False) -> None:
        """`as_ids` spells tokens as token_id:N. `with_ids` does, and gives chat's a token_id."""
        self._vocabulary = vocabulary
        self._label = label_by_id if as_ids else vocabulary.label
        self._entries = vocabulary.entries_by_id if as_ids else vocabulary.entries
        if with_ids:
            self._entries = vocabulary.entries_with_id

    def for_text(self, delta: OutputDelta, text_start: int) -> TextLogprobs:
        """A completion's logprobs, for output whose text starts at `text_start`."""
        offsets = [text_start + offset for offset in delta.offsets]
        tops = map(self._top_by_label, scored(delta.tokens, delta))
        listed = lazy_array(tops) if len(offsets) > ITEMS_A_PART else list(tops)
        return TextLogprobs(
            list(map(self._label, delta.tokens)), [*delta.logprobs], listed, offsets
        )

    def for_echo(
        self, prompt: list[int], scores: Scores, count: int, text: str, delta: OutputDelta
    ) -> TextLogprobs:
        """The logprobs of a prompt and then of its output. The first token's is null."""
        offsets = self._offsets(prompt, text) + [len(text) + offset for offset in delta.offsets]
        positions = chain(scored_prompt(prompt, scores, count), scored(delta.tokens, delta))
        return TextLogprobs(
            lazy_array(map(self._label, chain(prompt, delta.tokens))),
            [None, *scores.logprobs, *delta.logprobs],
            lazy_array(chain([None], map(self._top_by_label, positions))),
            offsets,
        )

    def for_chat(self, delta: OutputDelta) -> ChatLogprobs:
        """Chat's logprobs, good only for encoding: they are JSON already, which costs less."""
        positions = scored(delta.tokens, delta)
        if len(delta.tokens) <= ITEMS_A_PART:
            return cast(ChatLogprobs, Raw(b'{"content":[%b]}' % self._chat_entries(positions)))
        runs = iter(lambda: self._chat_entries(islice(positions, ITEMS_A_PART)), b"")
        content = array_parts([run] for run in runs)
        return cast(ChatLogprobs, LazyJson(chain([b'{"content":'], content, [b"}"])))

    def for_prompt(
        self, prompt: list[int], scores: Scores | None, count: int | None = None
    ) -> PromptLogprobs | None:
        """A prompt's logprobs in vLLM's shape, with at most `count` top ones at a position."""
        if scores is None:
            return None
        positions = map(self._top_by_id, scored_prompt(prompt, scores, count), scores.ranks)
        return lazy_array(chain([None], positions))

    def _chat_entries(self, positions: Iterable[Scored]) -> bytes:
        made, make, content = self._entries.made, self._entries.make, []
        for token, logprob, best in positions:
            others = [(made[other] or make(other)) % encode(value) for other, value in best]
            own = (made[token] or make(token)) % encode(logprob)
            content.append(b'%b,"top_logprobs":[%b]}' % (own[:-1], b",".join(others)))
        return b",".join(content)

    def _top_by_id(self, position: Scored, rank: int) -> dict[str, RankedLogprob]:
        (token, logprob, best), label = position, self._vocabulary.label
        top = {str(token): RankedLogprob(logprob, rank, label(token))}
        for place, (other, value) in enumerate(best, 1):
            top.setdefault(str(other), RankedLogprob(value, place, label(other)))
        return top

    def _top_by_label(self, position: Scored) -> dict[str, float] | None:
        (token, logprob, best), label = position, self._label
        top: dict[str, float] = {}
        for other, value in best:
            top.setdefault(label(other), value)  # of two ids with one label, the better
        top[label(token)] = logprob  # the chosen token is always listed
        return top

    def _offsets(self, prompt: list[int], text: str) -> list[int]:
        """Where each prompt token starts in `text`.

        They are counted from the end, since a tokenizer may put a BOS and a space before the text.
        """
        detokenizer, offsets, length = Detokenizer(self._vocabulary.token_bytes), [], 0
        for token in prompt:
            offsets.append(length)
            length += len(detokenizer.add(token))
        length += len(detokenizer.flush())
        return [max(0, offset + len(text) - length) for offset in offsets]


def scored(tokens: Iterable[int], scores: OutputDelta | Scores) -> Iterator[Scored]:
    """Pair each token with its logprob and its position's top logprobs."""
    tops: Iterable[TopLogprobs] = scores.top_logprobs
    if not tops:
        tops = repeat([])
    elif isinstance(scores.top_logprobs[0], Raw):  # those that are packed come first
        tops = map(top_of, tops)
    return zip(tokens, scores.logprobs, tops, strict=False)


def scored_prompt(prompt: list[int], scores: Scores, count: int | None = None) -> Iterator[Scored]:
    """Like `scored`, from a prompt's second token on, with at most `count` top logprobs each."""
    for token, logprob, best in scored(islice(prompt, 1, None), scores):
        yield token, logprob, best[:count]
