"""The JSON of replies: a whole one, or the server-sent events of a stream."""

import time
import uuid
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from msgspec.json import encode

from sluice.services.gateway.bodies import Body
from sluice.services.gateway.generation import Generation, Piece
from sluice.services.gateway.vocabulary import Vocabulary
from sluice.shared.messages import TopLogprobs

Json = dict[str, Any]


class Reply:
    """What completions and chat share. A subclass shapes the choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, prompt: list[int], model: str, vocabulary: Vocabulary) -> None:
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.streamed = body.stream
        self._body = body
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._wants_logprobs = body.alternatives is not None
        self._first = True
        self._envelope: Json = {
            "id": self.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, generation: Generation) -> bytes:
        reply = self._with_choice(generation.take(), generation)
        return encode(reply | {"usage": self._usage(generation)})

    def events(self, generation: Generation) -> bytes:
        """One event for all that has arrived, if anything has, and then the end, if it has come."""
        piece = generation.take()
        options = self._body.stream_options
        events = b""
        if piece.tokens or generation.finish:
            chunk = self._with_choice(piece, generation)
            if options.include_usage:
                chunk["usage"] = self._usage(generation) if options.continuous_usage_stats else None
            events = _event(encode(chunk))
        if not generation.ended:
            return events
        if generation.error:
            events += _event(generation.error.json())
        elif options.include_usage:
            usage = {"choices": [], "usage": self._usage(generation)}
            events += _event(encode(self._envelope | usage))
        return events + _event(b"[DONE]")

    def _with_choice(self, piece: Piece, generation: Generation) -> Json:
        choice: Json = {
            "index": 0,
            "logprobs": self._logprobs(piece) if self._wants_logprobs else None,
            "finish_reason": generation.finish,
        }
        if generation.finish:
            choice["weight_versions"] = generation.weight_versions
        self._add_text(choice, "".join(piece.texts))
        reply = {**self._envelope, "choices": [choice], "weight_version": generation.weight_version}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
            if self._first:
                self._add_prompt_ids(reply, choice)
        self._first = False
        return reply

    def _usage(self, generation: Generation) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": generation.output_tokens,
            "total_tokens": len(self._prompt) + generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }

    def _add_text(self, choice: Json, text: str) -> None:
        raise NotImplementedError

    def _add_prompt_ids(self, reply: Json, choice: Json) -> None:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Json:
        raise NotImplementedError


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _add_text(self, choice: Json, text: str) -> None:
        choice["text"] = text

    def _add_prompt_ids(self, reply: Json, choice: Json) -> None:
        choice["prompt_token_ids"] = self._prompt

    def _logprobs(self, piece: Piece) -> Json:
        label = self._vocabulary.label
        labels, tops = [], []
        for token, logprob, best in _scored(piece):
            top: dict[str, float] = {}
            for other, value in best:
                top.setdefault(label(other), value)  # of two ids with one label, the better
            labels.append(label(token))
            top[labels[-1]] = logprob  # the chosen token is always listed
            tops.append(top)
        return {
            "tokens": labels,
            "token_logprobs": piece.logprobs,
            "top_logprobs": tops,
            "text_offset": piece.offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _add_text(self, choice: Json, text: str) -> None:
        # The role waits for the first token, which clients time by the first chunk.
        message = {"role": "assistant", "content": text} if self._first else {"content": text}
        choice["delta" if self.streamed else "message"] = message

    def _add_prompt_ids(self, reply: Json, choice: Json) -> None:
        reply["prompt_token_ids"] = self._prompt

    def _logprobs(self, piece: Piece) -> Json:
        content = []
        for token, logprob, best in _scored(piece):
            entry = self._entry(token, logprob)
            entry["top_logprobs"] = [self._entry(*other) for other in best]
            content.append(entry)
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._vocabulary.token_bytes[token]
        return {"token": self._vocabulary.label(token), "logprob": logprob, "bytes": list(data)}


def _scored(piece: Piece) -> Iterator[tuple[int, float, TopLogprobs]]:
    return zip(piece.tokens, piece.logprobs, piece.top_logprobs or repeat([]), strict=False)


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
