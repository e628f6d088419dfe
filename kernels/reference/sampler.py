"""Sampling and scoring in NumPy, over the tables' own memory. The kernels all agree with it."""

import numpy as np

from sluice.kernels.reference import draw
from sluice.kernels.reference.extras import LastLogits
from sluice.kernels.state.rows import NON_FINITE, Drawn, Finish, LogprobsKind, Row, Run
from sluice.kernels.state.tables import Tables


class ReferenceSampler:
    """Draws tokens, appends them to their rows, and computes logprobs, one row at a time."""

    def __init__(self, tables: Tables) -> None:
        self._state, self._tokens, self._runs, self._drawn = map(
            tables.host_view, ["rows", "tokens", "runs", "drawn"]
        )
        self._biases, self._masks, self._mask_indices, self._targets, self._scores = map(
            tables.host_view, ["biases", "masks", "mask_indices", "targets", "scores"]
        )
        self._logprob_ids = tables.host_view("logprob_ids")
        self._id_logprobs = tables.host_view("id_logprobs").view(np.float32)
        self.last = LastLogits(np.zeros((len(self._runs), 2), np.int32))

    def sample(self, logits: np.ndarray) -> None:
        self.last.raw, self.last.adjusted = logits, {}
        self._drawn[:, Drawn.TOKEN] = -1
        for first in np.flatnonzero(self._runs[: len(logits), Run.OFFSET] == 0):
            row, count, drafts = self._runs[first, [Run.ROW, Run.COUNT, Run.DRAFTS]]
            state = self._state[row]
            if state[Row.DONE]:
                continue
            state[Row.COMPUTED] += count
            is_due = state[Row.COMPUTED] >= state[Row.LENGTH]
            for run in range(first, first + drafts + 1):
                if not draw.is_finite(raw := draw.clamp(logits[run])):
                    self._drawn[run, Drawn.TOKEN], state[Row.DONE] = NON_FINITE, 1
                    break
                guessed = is_due and self._draw(raw, row, run)
                self._drawn[run, Drawn.GUESSED] = guessed and run == first
                if not guessed:
                    break

    def _draw(self, raw: np.ndarray, row: int, run: int) -> bool:
        """Draw a run's token and append it. True if it was the row's draft, and the row goes on."""
        state, adjusted = self._state[row], raw
        if state[Row.LENGTH] < state[Row.ADJUST_UNTIL]:
            adjusted = self.last.adjusted[run] = self.adjust(raw, row, run, state[Row.LENGTH])
        token, logprobs = _draw_token(state, raw, adjusted, self._drawn[run], self.last.cuts[run])
        asked = self._logprob_ids[row, : state[Row.NUM_LOGPROB_IDS]]
        self._id_logprobs[run, : len(asked)] = logprobs[asked]
        guessed = token == self._tokens[row, state[Row.LENGTH]]
        self._drawn[run, Drawn.FINISH] = self._append(row, token)
        return bool(guessed and not state[Row.DONE] and state[Row.LENGTH] % state[Row.GRID] >= 2)

    def score(self, logits: np.ndarray, first: int) -> None:
        self.last.raw = logits
        for index, own in enumerate(logits, first):
            target, top_logprobs = self._targets[index]
            if target < 0:
                continue
            if draw.is_finite(raw := draw.clamp(own)):
                _report(self._scores[index], raw, _log_softmax(raw), target, top_logprobs)
                ahead = (raw > raw[target]).sum() + (raw[:target] == raw[target]).sum()
                self._scores[index, Drawn.RANK] = 1 + ahead
            else:
                self._scores[index, Drawn.TOKEN] = NON_FINITE

    def adjust(self, raw: np.ndarray, row: int, run: int, position: int) -> np.ndarray:
        """Adjust the logits of the token at a position. Drafts before it count as drawn."""
        state, logits = self._state[row], raw.copy()
        ids, biases = self._biases[row].reshape(-1, 2)[: state[Row.NUM_BIASES]].T
        logits[ids] += biases.view(np.float32)
        if state[Row.PENALISED]:
            repetition, presence, frequency = state.view(np.float32)[Row.REPETITION :][:3]
            seen = self._tokens[row, :position]
            with np.errstate(over="ignore"):
                old = logits[seen]
                logits[seen] = np.where(old > 0, old / repetition, old * repetition)
            ids, counts = np.unique(seen[state[Row.PROMPT_LENGTH] :], return_counts=True)
            logits[ids] -= presence + frequency * counts.astype(np.float32)
        logits = np.fmin(np.fmax(logits, draw.LOWEST_ALLOWED), -draw.FLOOR)
        if position < state[Row.MIN_LENGTH]:
            stop_ids = state[Row.STOP_IDS :]
            logits[stop_ids[stop_ids >= 0]] = draw.TOO_EARLY
        if (mask := self._mask_indices[run, 0]) >= 0:
            allowed = np.unpackbits(self._masks[mask].view(np.uint8), bitorder="little")
            logits[allowed[: len(logits)] == 0] = draw.FLOOR
        return logits

    def _append(self, row: int, token: int) -> Finish:
        state = self._state[row]
        self._tokens[row, state[Row.LENGTH]] = token
        state[Row.COMPUTED] = state[Row.LENGTH]
        state[Row.LENGTH] += 1
        finish = Finish.LENGTH if state[Row.LENGTH] == state[Row.LIMIT] else Finish.NONE
        finish = Finish.STOP if token in state[Row.STOP_IDS :] else finish
        state[Row.DONE] = finish != Finish.NONE
        return finish


def _draw_token(
    state: np.ndarray, raw: np.ndarray, logits: np.ndarray, drawn: np.ndarray, cut: np.ndarray
) -> tuple[int, np.ndarray]:
    """Draw a token into an entry of `drawn`, and note its cut. Return it, and all logprobs."""
    temperature, top_p, min_p = state.view(np.float32)[Row.TEMPERATURE :][:3].tolist()
    kept = None
    if temperature == 0:
        token = int(logits.argmax())
    else:
        seed = int(state[Row.SEED_LOW : Row.SEED_HIGH + 1].view(np.int64)[0])
        kept = draw.kept_tokens(logits, temperature, int(state[Row.TOP_K]), top_p, min_p)
        cut.view(np.float32)[0] = pivot = logits[kept].min()
        cut[1] = np.flatnonzero(kept & (logits == pivot))[-1]
        token = draw.draw(logits, kept, temperature, seed, state[Row.CHOICE], state[Row.LENGTH])
    if state[Row.MODE] == LogprobsKind.RAW:
        logits, logprobs = raw, _log_softmax(raw)
    elif state[Row.MODE] == LogprobsKind.TEMPERATURE or kept is None:
        logprobs = _log_softmax(logits, temperature or 1.0)
    else:
        logprobs = _log_softmax(np.where(kept, logits, -np.inf), temperature)
    _report(drawn, logits, logprobs, token, state[Row.TOP_LOGPROBS])
    return token, logprobs


def _log_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    shifted = (logits - logits.max()) / np.float32(temperature)
    return np.maximum(shifted - np.log(np.exp(shifted).sum()), draw.LOWEST_LOGPROB)


def _report(
    entry: np.ndarray, logits: np.ndarray, logprobs: np.ndarray, token: int, top_logprobs: int
) -> None:
    entry[Drawn.TOKEN] = token
    entry.view(np.float32)[Drawn.LOGPROB] = logprobs[token]
    if top_logprobs:
        top = np.flatnonzero(draw.kept_tokens(logits, 1.0, int(top_logprobs), 1.0))
        top = top[np.argsort(-logits[top], kind="stable")]
        entry[Drawn.TOP_TOKENS :][: len(top)] = top
        entry.view(np.float32)[Drawn.TOP_LOGPROBS :][: len(top)] = logprobs[top]
