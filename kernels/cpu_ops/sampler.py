"""The CPU's kernels for sampling and logprobs, as `draw.py` defines. A task is one token's logits.

Drawing and scoring report through the same code, so they give a token the same bits.
"""

import math
from collections.abc import Callable

from sluice.kernels.cpu_ops.jit.language import (
    Array,
    Floats,
    Ints,
    Kernel,
    SizeArgument,
    VectorSlice,
    exp,
)
from sluice.kernels.cpu_ops.jit.values import DOUBLE, FLOAT, INT, LONG, Number, Value
from sluice.kernels.reference.draw import CHUNK, FLOOR, LOWEST_LOGPROB
from sluice.kernels.state.rows import NON_FINITE, Drawn, LogprobsKind, Row, Run
from sluice.shared.protocol.messages import MAX_LOGPROB_IDS

HIGHEST_NOISE = 17.0  # no Gumbel variate from 23 bits is above it


def draw(
    k: Kernel,
    run: Value,
    drawn: Ints,
    runs: Ints,
    states: Ints,
    logprob_ids: Ints,
    id_logprobs: Floats,
    cuts: Ints,  # as in `LastLogits`
    logits: Floats,
    adjusted: Floats,  # in a step that has any: the logits of the rows that are
    scratch: Floats,  # [threads, 2, vocabulary]
    vocab: SizeArgument,
) -> None:
    own, entry = runs + run * Run.WIDTH, drawn + run * Drawn.WIDTH
    state, raw = states + own[Run.ROW] * Row.WIDTH, LogitsRow(k, logits + run * vocab, vocab)
    position = state[Row.COMPUTED] + own[Run.OFFSET] + own[Run.COUNT]
    entry[Drawn.TOKEN] = -1
    with k.when(state[Row.DONE] == 0):
        entry[Drawn.TOKEN] = k.number(-1).where(_is_finite(raw.clamp()), NON_FINITE)
    is_due = (position >= state[Row.LENGTH]) & (state[Row.DONE] == 0)
    with k.when(is_due & (entry[Drawn.TOKEN] != NON_FINITE)):
        is_adjusted = adjusted.given & (state[Row.LENGTH] < state[Row.ADJUST_UNTIL])
        address = (adjusted + run * vocab).address.where(is_adjusted, raw.values.address)
        own_scratch = scratch + 2 * k.thread * vocab
        cut = cuts + 2 * run
        logprob = _draw(k, entry, state, position, raw, raw.at(address), own_scratch, cut)
        asked = logprob_ids + own[Run.ROW] * MAX_LOGPROB_IDS
        for place in k.range(0, state[Row.NUM_LOGPROB_IDS]):
            id_logprobs[run * MAX_LOGPROB_IDS + place] = logprob(asked[place])


def _is_finite(top: Value) -> Value:
    """Tell what `draw.is_finite` does, from the best of the clamped logits."""
    return top.apply("fabs") < -FLOOR


def _draw(
    k: Kernel,
    entry: Array,
    state: Array,
    position: Value,
    raw: "LogitsRow",
    adjusted: "LogitsRow",
    scratch: Array,
    cut: Array,
) -> Callable[[Value], Value]:
    """Draw a token into `entry`. Return a function that emits any token's logprob."""
    temperature, top_p, min_p = (state.of("float32")[Row.TEMPERATURE + n] for n in range(3))
    top = adjusted.top()
    token, kept_at = k.variable(0), k.variable(adjusted.values.address)
    with k.when(temperature == 0):
        token.set(adjusted.find(top, k.number(-1)))
    with k.when(temperature > 0):
        with k.when((state[Row.TOP_K] > 0) | (top_p < 1) | (min_p > 0)):
            kept = LogitsRow(k, scratch, raw.size)
            _filter(k, kept, cut, adjusted, top, temperature, state[Row.TOP_K], top_p, min_p)
            kept_at.set(kept.values.address)
        noise = Noise(state[Row.SEED_LOW], state[Row.SEED_HIGH], position, state[Row.CHOICE])
        token.set(_choose(k, raw.at(kept_at), top, temperature, noise))

    is_raw = state[Row.MODE] == LogprobsKind.RAW
    ranked = raw.at(raw.values.address.where(is_raw, adjusted.values.address))
    weighed = raw.at(
        kept_at.where(state[Row.MODE] == LogprobsKind.PROCESSED, ranked.values.address)
    )
    temperature = temperature.like(1).where(is_raw | (temperature == 0), temperature)
    return _report(k, entry, ranked, weighed, temperature, token, state[Row.TOP_LOGPROBS])


def score(
    k: Kernel, task: Value, scores: Ints, targets: Ints, logits: Floats, vocab: SizeArgument
) -> None:
    target, raw = targets[2 * task], LogitsRow(k, logits + task * vocab, vocab)
    with k.when(target >= 0):
        top = raw.clamp()
        entry, own, ahead = scores + task * Drawn.WIDTH, raw.values[target], k.vector(0)
        _report(k, entry, raw, raw, k.number(1.0), target, targets[2 * task + 1])
        for vec in k.slices(vocab):
            x = raw.read(vec)
            ahead += (x > own) | ((x == own) & (k.indices(vec.start) < target))
        entry[Drawn.RANK] = ahead.sum() + 1
        entry[Drawn.TOKEN] = target.where(_is_finite(top), NON_FINITE)


class LogitsRow:
    """One token's logits, with -inf for each id that a filter has dropped."""

    def __init__(self, k: Kernel, values: Array, size: Value) -> None:
        self.k, self.values, self.size = k, values, size

    def at(self, address: Value) -> "LogitsRow":
        return LogitsRow(self.k, self.k.array(address, "float32"), self.size)

    def read(self, vec: VectorSlice) -> Value:
        return vec.keep(self.values[vec], -math.inf)

    def clamp(self) -> Value:
        """Clamp the logits in place as `draw.clamp` does, and return the highest."""
        top = self.k.vector(FLOOR)
        for vec in self.k.slices(self.size):
            self.values[vec] = x = self.values[vec].min(-FLOOR).max(FLOOR)
            top.set(vec.keep(x, FLOOR).max(top))
        return top.fold(Value.max)

    def top(self, below: Number = math.inf) -> Value:
        top = self.k.vector(-math.inf)
        for vec in self.k.slices(self.size):
            x = self.read(vec)
            top.set(x.where(x < below, -math.inf).max(top))
        return top.fold(Value.max)

    def find(self, value: Value, after: Value) -> Value:
        """Find the first id past `after` whose logit is this value, or else return the size."""
        found = self.k.vector(self.size)
        for vec in self.k.slices(self.size):
            ids = self.k.indices(vec.start)
            found.set(ids.where((self.read(vec) == value) & (ids > after), self.size).min(found))
        return found.fold(Value.min).to(LONG)

    def chunk_sum(self, start: Value, term: Callable[[VectorSlice], Value]) -> Value:
        total = self.k.vector()
        for vec in self.k.slices((start + CHUNK).min(self.size), start):
            total += term(vec)
        return total.sum()

    def sum(self, term: Callable[[VectorSlice], Value]) -> Value:
        total = self.k.variable(0.0)
        for start in self.k.range(0, self.size, CHUNK):
            total += self.chunk_sum(start, term)
        return total.get()

    def keep_best(self, need: Value, masses: Array | None = None) -> tuple[Value, Value]:
        """Drop all but the fewest best tokens whose number, or whose masses, come to `need`.

        The lowest logit that stays is found by bisecting over the floats, so nothing is sorted.
        Return it, and the last id that stays among its ties.
        """
        k, values, need = self.k, self.values, need.to(FLOAT)

        def measure(vec: VectorSlice) -> Value:
            return k.number(1.0).repeat(vec.lanes) if masses is None else masses[vec]

        low, high = (k.variable(_order(k.number(limit))) for limit in (FLOOR, -FLOOR))
        for _ in k.repeat_while(lambda: low < high):
            middle = low + (high - low + 1) // 2
            bound = _unorder(middle)
            enough = self.sum(lambda vec: measure(vec).where(self.read(vec) >= bound, 0)) >= need  # noqa: B023
            low.set(middle.where(enough, low))
            high.set(high.where(enough, middle - 1))
        lowest = _unorder(low)
        above = self.sum(lambda vec: measure(vec).where(self.read(vec) > lowest, 0))
        missing, last = k.variable((need - above).to(DOUBLE)), k.variable(-1)
        for token in k.range(0, self.size):
            with k.when(values[token] == lowest):  # ties go to the lowest id
                values[token] = lowest.where(missing > 0, -math.inf)
                last.set(token.where(missing > 0, last))
                missing += 0 - measure(VectorSlice(token, 1)).sum()
        for vec in k.slices(self.size):
            values[vec] = values[vec].where(values[vec] >= lowest, -math.inf)
        return lowest, last.get()


class Noise:
    """Gumbel noise from Philox4x32-10, as in `draw.gumbel`."""

    def __init__(self, low: Value, high: Value, position: Value, choice: Value) -> None:
        self.key = low & 0xFFFFFFFF, high & 0xFFFFFFFF
        self.position, self.choice = position, choice

    def gumbel(self, index: Value, level: int) -> Value:
        low, (k0, k1) = 0xFFFFFFFF, self.key
        c0, c1, c2, c3 = index, self.position, self.choice, index.like(level)
        for _ in range(10):
            a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
            c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & low, (a >> 32) ^ c3 ^ k1, a & low
            k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
        uniform = ((c0 >> 9).to(DOUBLE) + 0.5) / 2**23
        return 0 - (0 - uniform.apply("log")).apply("log")


def _filter(
    k: Kernel,
    kept: LogitsRow,
    cut: Array,
    logits: LogitsRow,
    top: Value,
    temperature: Value,
    top_k: Value,
    top_p: Value,
    min_p: Value,
) -> None:
    least = top + (temperature.to(DOUBLE) * min_p.to(DOUBLE).apply("log")).to(FLOAT)
    for vec in k.slices(kept.size):
        kept.values[vec] = logits.values[vec].where(logits.values[vec] >= least, -math.inf)
    pivot = cut.of("float32")
    pivot[0], cut[1] = least, kept.size

    def tighten(lowest: Value, last: Value) -> None:
        with k.when(lowest >= pivot[0]):  # it is lower if too few were left to drop any
            pivot[0], cut[1] = lowest, last

    with k.when(top_k > 0):
        tighten(*kept.keep_best(top_k))
    with k.when(top_p < 1):
        masses = kept.values + kept.size
        for vec in k.slices(kept.size):
            masses[vec] = exp((kept.values[vec] - top) / temperature)
        need = top_p * kept.sum(masses.__getitem__)
        tighten(*kept.keep_best(need.max(0.5), masses))  # the best token's mass is 1


def _choose(k: Kernel, kept: LogitsRow, top: Value, temperature: Value, noise: Noise) -> Value:
    best, chunk, token = k.variable(k.number(-math.inf).to(DOUBLE)), k.variable(0), k.variable(0)
    for start in k.range(0, kept.size, CHUNK):
        mass = kept.chunk_sum(start, lambda vec: exp((kept.read(vec) - top) / temperature))
        merit = mass.apply("log").to(DOUBLE) + noise.gumbel(start // CHUNK, 0)
        chunk.set(start.where(merit > best, chunk))
        best.set(merit.max(best))
    best.set(-math.inf)
    for index in k.range(chunk, (chunk + CHUNK).min(kept.size)):
        scaled = ((kept.values[index] - top) / temperature).to(DOUBLE)
        with k.when(scaled + HIGHEST_NOISE > best):
            merit = scaled + noise.gumbel(index, 1)
            token.set(index.where(merit > best, token))
            best.set(merit.max(best))
    return token.get()


def _report(
    k: Kernel,
    entry: Array,
    ranked: LogitsRow,
    weighed: LogitsRow,
    temperature: Value,
    token: Value,
    top_logprobs: Value,
) -> Callable[[Value], Value]:
    top = weighed.top()
    offset = weighed.sum(lambda vec: exp((weighed.read(vec) - top) / temperature)).apply("log")

    def logprob(of: Value) -> Value:
        return ((weighed.values[of] - top) / temperature - offset).max(LOWEST_LOGPROB)

    entry[Drawn.TOKEN], entry.of("float32")[Drawn.LOGPROB] = token, logprob(token)
    value, last = k.variable(top), k.variable(-1)
    for place in k.range(0, top_logprobs.min(ranked.size)):
        last.set(ranked.find(value, last))
        with k.when(last == ranked.size):
            value.set(ranked.top(below=value))
            last.set(ranked.find(value, k.number(-1)))
        entry[Drawn.TOP_TOKENS + place] = last
        entry.of("float32")[Drawn.TOP_LOGPROBS + place] = logprob(last)
    return logprob


def _order(x: Value) -> Value:
    """Map a float to an integer that sorts as it does."""
    bits = x.bits_as(INT).to(LONG)
    return bits.where(bits >= 0, bits ^ 0x7FFFFFFF)


def _unorder(key: Value) -> Value:
    return key.where(key >= 0, key ^ 0x7FFFFFFF).to(INT).bits_as(FLOAT)
