"""The span of a generation request, in the terms of OpenTelemetry's GenAI conventions."""

import json
import os
from collections.abc import Sequence

from sluice.services.gateway.generation.output import RequestOutput
from sluice.services.gateway.inputs.job import Job
from sluice.services.gateway.telemetry.choice_observer import ChoiceObserver, Meter
from sluice.services.gateway.telemetry.middleware import current_exchange
from sluice.services.gateway.text.served_model import ServedModel
from sluice.shared.protocol.messages import BACKGROUND, Submit
from sluice.shared.telemetry.spans import Attributes, Tracer

MAX_TRACED_CHOICES = 16  # the attempts of further ones would bury the trace
MAX_CAPTURED_TOKENS = 4096
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Inference:
    def __init__(self, meter: Meter, model: ServedModel, job: Job, id: str) -> None:
        self._meter = meter
        self._exchange = exchange = current_exchange()
        self._model = model
        self._job = job
        self._ended: list[ChoiceObserver] = []
        exchange.request_id = exchange.request_id or id
        operation = "chat" if job.prompt_field == "messages" else "text_completion"
        prepare = exchange.span.child("prepare")
        prepare.started = exchange.span.started
        prepare.end()
        self._span = span = exchange.span.child(f"{operation} {model.name}")
        span.set({"gen_ai.operation.name": operation, "gen_ai.request.model": model.name})
        span.set({"gen_ai.response.id": id, "gen_ai.response.model": model.name})

    def watch(self, submits: list[Submit], group: RequestOutput) -> None:
        """Give each choice its Watch. The span ends when all of them have."""
        meter, exchange = self._meter, self._exchange
        span = self._span.set(_asked(self._job, submits[0]))
        for index, (submit, generation) in enumerate(zip(submits, group.generations, strict=True)):
            parent = span if index < MAX_TRACED_CHOICES else Tracer().begin("")
            generation.watch = ChoiceObserver(
                meter,
                exchange,
                parent,
                index,
                len(submit.prompt),
                self._end,
                submit.priority != BACKGROUND,
            )

    def _end(self, watch: ChoiceObserver) -> None:
        self._ended.append(watch)
        if len(self._ended) < self._job.choices:
            return
        job, span, watches = self._job, self._span, sorted(self._ended, key=lambda w: w.index)
        prompt, output = sum(map(len, job.prompts)), sum(watch.tokens for watch in watches)
        self._exchange.fields |= {"prompt_tokens": prompt, "output_tokens": output}
        if not span.recording:
            return
        span.error = next((watch.failure for watch in watches if watch.failure), "")
        firsts = [watch.first_token for watch in watches if watch.first_token]
        cached = sum(watch.cached for watch in watches[:: job.options.n])
        span.set(
            {
                "gen_ai.usage.input_tokens": prompt,
                "gen_ai.usage.output_tokens": output,
                "gen_ai.usage.cache_read.input_tokens": cached,
                "gen_ai.response.finish_reasons": [watch.finish for watch in watches],
                "gen_ai.response.time_to_first_chunk": min(firsts, default=None),
            }
        )
        if os.environ.get(CAPTURE, "").lower() in ("true", "span_only", "span_and_event"):
            span.set(self._content(watches[:MAX_TRACED_CHOICES]))
        span.end()

    def _content(self, watches: list[ChoiceObserver]) -> Attributes:
        """The prompt is one message, as the model saw it, template and all."""
        token_bytes = self._model.tokenizer.vocabulary.token_bytes

        def message(role: str, tokens: Sequence[int]) -> Attributes:
            text = b"".join(token_bytes[token] for token in tokens[-MAX_CAPTURED_TOKENS:])
            return {
                "role": role,
                "parts": [{"type": "text", "content": text.decode(errors="replace")}],
            }

        inputs = [message("user", prompt) for prompt in self._job.prompts[:MAX_TRACED_CHOICES]]
        outputs = [message("assistant", w.output) | {"finish_reason": w.finish} for w in watches]
        return {
            "gen_ai.input.messages": json.dumps(inputs),
            "gen_ai.output.messages": json.dumps(outputs),
        }


def _asked(job: Job, first: Submit) -> Attributes:
    params = first.params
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
