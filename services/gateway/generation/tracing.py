"""The span of a generation request, in the terms of OpenTelemetry's GenAI conventions."""

import json
import os
from collections.abc import Sequence

from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver, TokenMeter
from sluice.services.gateway.telemetry.middleware import current_trace
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import BACKGROUND, Submit
from sluice.shared.telemetry.spans import Attributes, Tracer

MAX_TRACED_CHOICES = 16  # the attempts of further ones would bury the trace
MAX_CAPTURED_TOKENS = 4096
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class GenerationSpan:
    """One request's span, under which each of its choices' attempts is traced."""

    def __init__(self, meter: TokenMeter, model: ServedModel, job: Job, id: str) -> None:
        self._meter = meter
        self._trace = trace = current_trace()
        self._model = model
        self._job = job
        self._ended: list[ChoiceObserver] = []
        trace.id, trace.request_id = id, trace.request_id or id
        trace.names, trace.prompt_tokens = job.names or (), sum(map(len, job.prompts))
        if any(job.adapters):
            trace.adapters = [adapter.name for adapter in job.adapters if adapter]
        if job.attachments:
            trace.image_tokens = sum(tile.size for own in job.attachments for tile in own)
        self._span = trace.span
        if trace.span.recording:
            self._begin_span(id)

    def _begin_span(self, id: str) -> None:
        trace, model, job = self._trace, self._model, self._job
        operation = "chat" if job.prompt_field == "messages" else "text_completion"
        if model.pooling:
            operation = "classify" if model.pooling.labels else "embeddings"
        prepare = trace.span.child("prepare")
        prepare.started = trace.span.started
        prepare.end()
        self._span = span = trace.span.child(f"{operation} {model.name}")
        name = job.model_name(model.name)
        span.set({"gen_ai.operation.name": operation, "gen_ai.request.model": name})
        span.set({"gen_ai.response.id": id, "gen_ai.response.model": name})

    def observers(self, submits: list[Submit]) -> list[ChoiceObserver]:
        """Make an observer for each choice. The span ends when all of them have closed."""
        if (span := self._span).recording:
            span.set(_asked(self._job, submits[0]))
        self._trace.n = self._job.options.n
        self._trace.choices = observers = [
            ChoiceObserver(
                self._meter,
                self._trace,
                span if index < MAX_TRACED_CHOICES else Tracer().begin(""),
                index,
                len(submit.prompt),
                self._end,
                timed=submit.priority != BACKGROUND,
            )
            for index, submit in enumerate(submits)
        ]
        return observers

    def _end(self, observer: ChoiceObserver) -> None:
        self._ended.append(observer)
        if len(self._ended) < self._job.choices:
            return
        job, span, observers = self._job, self._span, sorted(self._ended, key=lambda w: w.index)
        lengths = [observer.tokens for observer in observers]
        prompt, output = self._trace.prompt_tokens, sum(lengths)
        self._meter.longest.append(max(lengths))
        self._trace.fields |= {"prompt_tokens": prompt, "output_tokens": output}
        if not span.recording:
            return
        span.error = next((observer.failure for observer in observers if observer.failure), "")
        firsts = [observer.first_token for observer in observers if observer.first_token]
        cached = sum(observer.cached for observer in observers[:: job.options.n])
        span.set(
            {
                "gen_ai.usage.input_tokens": prompt,
                "gen_ai.usage.output_tokens": output,
                "gen_ai.usage.cache_read.input_tokens": cached,
                "gen_ai.response.finish_reasons": [observer.finish for observer in observers],
                "gen_ai.response.time_to_first_chunk": min(firsts, default=None),
            }
        )
        if os.environ.get(CAPTURE, "").lower() in ("true", "span_only", "span_and_event"):
            span.set(self._content(observers[:MAX_TRACED_CHOICES]))
        span.end()

    def _content(self, observers: list[ChoiceObserver]) -> Attributes:
        """The span's input and output messages. A prompt is one message, template and all."""
        token_bytes = self._model.tokenizer.vocabulary.token_bytes

        def message(role: str, tokens: Sequence[int]) -> Attributes:
            text = b"".join(token_bytes[token] for token in tokens[-MAX_CAPTURED_TOKENS:])
            return {
                "role": role,
                "parts": [{"type": "text", "content": text.decode(errors="replace")}],
            }

        inputs = [message("user", prompt) for prompt in self._job.prompts[:MAX_TRACED_CHOICES]]
        outputs = [message("assistant", w.output) | {"finish_reason": w.finish} for w in observers]
        return {
            "gen_ai.input.messages": json.dumps(inputs),
            "gen_ai.output.messages": json.dumps(outputs),
        }


def _asked(job: Job, first: Submit) -> Attributes:
    params = first.params
    if job.vector_width:
        return {"gen_ai.provider.name": "sluice"}
    return {
        "gen_ai.provider.name": "sluice",
        "gen_ai.request.choice.count": job.choices if job.choices > 1 else None,
        "gen_ai.request.frequency_penalty": params.frequency_penalty or None,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.presence_penalty": params.presence_penalty or None,
        "gen_ai.request.seed": job.options.seed,
        "gen_ai.request.stream": job.stream,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_k": params.top_k or None,
        "gen_ai.request.top_p": params.top_p,
    }
