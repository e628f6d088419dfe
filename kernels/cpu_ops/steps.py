"""The kernels at the two ends of a step, which read and advance the row state of `rows.py`."""

from sluice.kernels.cpu_ops.jit.language import Ints, Kernel, SizeArgument
from sluice.kernels.cpu_ops.jit.values import Value
from sluice.kernels.state.rows import NON_FINITE, Drawn, Finish, Row, Run


def place(
    k: Kernel,
    run: Value,
    ids: Ints,
    positions: Ints,  # -1 in a row that is done
    row_starts: Ints,  # where each token's row begins in the table `blocks`
    rope_positions: Ints,
    runs: Ints,
    states: Ints,
    tokens: Ints,
    rope_shifts: Ints,
    context: SizeArgument,
    blocks_per_row: SizeArgument,
) -> None:
    entry = runs + run * Run.WIDTH
    row, count = entry[Run.ROW], entry[Run.COUNT]
    state = states + row * Row.WIDTH
    for index in k.range(0, count):
        token = entry[Run.LAST_TOKEN] + 1 - count + index
        ids[token], positions[token], row_starts[token] = 0, -1, row * blocks_per_row
        rope_positions[token] = 0
        with k.when(state[Row.DONE] == 0):
            positions[token] = position = state[Row.COMPUTED] + entry[Run.OFFSET] + index
            ids[token] = tokens[row * context + position]
            rope_positions[token] = (position + rope_shifts[row]).max(0)


def append_tokens(
    k: Kernel,
    _: Value,
    drawn: Ints,
    runs: Ints,
    states: Ints,
    tokens: Ints,
    context: SizeArgument,
    count: SizeArgument,
) -> None:
    """Append the draws to their rows, as far as each draft was the token drawn before it."""
    goes_on = k.variable(0)
    for run in k.range(0, count):
        entry, result = runs + run * Run.WIDTH, drawn + run * Drawn.WIDTH
        row, is_first = entry[Run.ROW], entry[Run.OFFSET] == 0
        state = states + row * Row.WIDTH
        with k.when(is_first):
            with k.when(state[Row.DONE] == 0):
                state[Row.COMPUTED] += entry[Run.COUNT]
            goes_on.set(result[Drawn.TOKEN] != -1)
        with k.when(goes_on == 0):
            result[Drawn.TOKEN] = -1
        with k.when(result[Drawn.TOKEN] == NON_FINITE):
            state[Row.DONE] = 1
            goes_on.set(0)
        with k.when(goes_on != 0):
            token, length = result[Drawn.TOKEN], state[Row.LENGTH]
            finish = k.variable(k.number(Finish.LENGTH).where(length + 1 == state[Row.LIMIT], 0))
            for column in k.range(Row.STOP_IDS, Row.WIDTH):
                finish.set(finish.where(state[column] != token, Finish.STOP))
            may_go_on = (finish == Finish.NONE) & ((length + 1) % state[Row.GRID] >= 2)
            goes_on.set((tokens[row * context + length] == token) & may_go_on)
            tokens[row * context + length] = token
            state[Row.COMPUTED], state[Row.LENGTH] = length, length + 1
            state[Row.DONE], result[Drawn.FINISH] = finish != Finish.NONE, finish
            result[Drawn.GUESSED] = goes_on.where(is_first, 0)
