"""Logprobs in their three shapes: completions', chat's, and vLLM's for a prompt."""

from collections.abc import Iterator
from itertools import repeat
from typing import cast

from msgspec import Raw, Struct
from msgspec.json import encode

from sluice.services.gateway.detokenizer import Detokenizer
from sluice.services.gateway.generation import Piece
from sluice.services.gateway.vocabulary import Vocabulary, label_by_id
from sluice.shared.messages import Scores, TopLogprobs

Scored = tuple[int, float, TopLogprobs]  # a token, its logprob, and the best at its position


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenLogprob(Alternative, gc=False):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedLogprob] | None]  # by token id; the prompt's own is first


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, *, as_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._label = label_by_id if as_ids else vocabulary.label
        self._as_ids = as_ids
        self._entries = vocabulary.entries_by_id if as_ids else vocabulary.entries

    def for_text(self, piece: Piece, text_start: int) -> TextLogprobs:
        offsets = [text_start + offset for offset in piece.offsets]
        return self._extended(TextLogprobs([], [], [], offsets), scored(piece.tokens, piece))

    def for_echo(self, prompt: list[int], scores: Scores, text: str, piece: Piece) -> TextLogprobs:
        """The prompt's tokens and then the output's. Nothing predicts the first, so it has null."""
        offsets = self._offsets(prompt, text) + [len(text) + offset for offset in piece.offsets]
        logprobs = TextLogprobs([self._label(prompt[0])], [None], [None], offsets)
        self._extended(logprobs, scored(prompt[1:], scores))
        return self._extended(logprobs, scored(piece.tokens, piece))

    def for_chat(self, piece: Piece) -> ChatLogprobs:
        spell = self._spelling_as_id if self._as_ids else self._vocabulary.spelling
        content = []
        for token, logprob, best in scored(piece.tokens, piece):
            others = []
            for other, value in best:
                label, data = spell(other)
                others.append(Alternative(label, value, data))
            label, data = spell(token)
            content.append(TokenLogprob(label, logprob, data, others))
        return ChatLogprobs(content)

    def for_chat_encoded(self, piece: Piece) -> ChatLogprobs:
        """What `for_chat` gives, good only for encoding: it is JSON already, which costs less."""
        made, make, content = self._entries.made, self._entries.make, []
        for token, logprob, best in scored(piece.tokens, piece):
            others = [(made[other] or make(other)) % encode(value) for other, value in best]
            own = (made[token] or make(token)) % encode(logprob)
            content.append(b'%b,"top_logprobs":[%b]}' % (own[:-1], b",".join(others)))
        return cast(ChatLogprobs, Raw(b'{"content":[%b]}' % b",".join(content)))

    def for_prompt(self, prompt: list[int], scores: Scores | None) -> PromptLogprobs | None:
        if scores is None:
            return None
        label = self._vocabulary.label
        positions: PromptLogprobs = [None]
        for (token, logprob, best), rank in zip(
            scored(prompt[1:], scores), scores.ranks, strict=True
        ):
            position = {str(token): RankedLogprob(logprob, rank, label(token))}
            for place, (other, value) in enumerate(best, 1):
                position.setdefault(str(other), RankedLogprob(value, place, label(other)))
            positions.append(position)
        return positions

    def _spelling_as_id(self, token: int) -> tuple[str, tuple[int, ...]]:
        return self._label(token), tuple(self._vocabulary.token_bytes[token])

    def _extended(self, logprobs: TextLogprobs, tokens: Iterator[Scored]) -> TextLogprobs:
        label = self._label
        for token, logprob, best in tokens:
            top: dict[str, float] = {}
            for other, value in best:
                top.setdefault(label(other), value)  # of two ids with one label, the better
            top[label(token)] = logprob  # the chosen token is always listed
            logprobs.tokens.append(label(token))
            logprobs.token_logprobs.append(logprob)
            logprobs.top_logprobs.append(top)
        return logprobs

    def _offsets(self, prompt: list[int], text: str) -> list[int]:
        """Counted from the end, since a tokenizer may put a BOS and a space before the text."""
        detokenizer, offsets, length = Detokenizer(self._vocabulary.token_bytes), [], 0
        for token in prompt:
            offsets.append(length)
            length += len(detokenizer.add(token))
        length += len(detokenizer.flush())
        return [max(0, offset + len(text) - length) for offset in offsets]


def scored(tokens: list[int], scores: Piece | Scores) -> Iterator[Scored]:
    return zip(tokens, scores.logprobs, scores.top_logprobs or repeat([]), strict=False)
