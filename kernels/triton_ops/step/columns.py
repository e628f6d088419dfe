"""The columns of the tables in `rows.py`, as the plain constants that a kernel can read.

Triton hashes the value of such a global into its cache key, so a changed layout is recompiled.
"""

import triton.language as tl

from sluice.kernels.state import rows
from sluice.kernels.state.rows import Drawn, Finish, LogprobsKind, Row, Run
from sluice.shared.protocol.messages import MAX_LOGIT_BIAS, MAX_LOGPROB_IDS

ROW_COMPUTED = tl.constexpr(Row.COMPUTED.value)
ROW_LENGTH = tl.constexpr(Row.LENGTH.value)
ROW_LIMIT = tl.constexpr(Row.LIMIT.value)
ROW_DONE = tl.constexpr(Row.DONE.value)
ROW_TEMPERATURE = tl.constexpr(Row.TEMPERATURE.value)
ROW_TOP_P = tl.constexpr(Row.TOP_P.value)
ROW_MIN_P = tl.constexpr(Row.MIN_P.value)
ROW_REPETITION = tl.constexpr(Row.REPETITION.value)
ROW_PRESENCE = tl.constexpr(Row.PRESENCE.value)
ROW_FREQUENCY = tl.constexpr(Row.FREQUENCY.value)
ROW_SEED_LOW = tl.constexpr(Row.SEED_LOW.value)
ROW_SEED_HIGH = tl.constexpr(Row.SEED_HIGH.value)
ROW_TOP_K = tl.constexpr(Row.TOP_K.value)
ROW_CHOICE = tl.constexpr(Row.CHOICE.value)
ROW_TOP_LOGPROBS = tl.constexpr(Row.TOP_LOGPROBS.value)
ROW_MODE = tl.constexpr(Row.MODE.value)
ROW_PROMPT_LENGTH = tl.constexpr(Row.PROMPT_LENGTH.value)
ROW_MIN_LENGTH = tl.constexpr(Row.MIN_LENGTH.value)
ROW_ADJUST_UNTIL = tl.constexpr(Row.ADJUST_UNTIL.value)
ROW_PENALISED = tl.constexpr(Row.PENALISED.value)
ROW_NUM_BIASES = tl.constexpr(Row.NUM_BIASES.value)
ROW_NUM_LOGPROB_IDS = tl.constexpr(Row.NUM_LOGPROB_IDS.value)
ROW_GRID = tl.constexpr(Row.GRID.value)
ROW_STOP_IDS = tl.constexpr(Row.STOP_IDS.value)
ROW_WIDTH = tl.constexpr(Row.WIDTH.value)

RUN_ROW = tl.constexpr(Run.ROW.value)
RUN_COUNT = tl.constexpr(Run.COUNT.value)
RUN_LAST_TOKEN = tl.constexpr(Run.LAST_TOKEN.value)
RUN_OFFSET = tl.constexpr(Run.OFFSET.value)
RUN_DRAFTS = tl.constexpr(Run.DRAFTS.value)
RUN_WIDTH = tl.constexpr(Run.WIDTH.value)

DRAWN_TOKEN = tl.constexpr(Drawn.TOKEN.value)
DRAWN_LOGPROB = tl.constexpr(Drawn.LOGPROB.value)
DRAWN_FINISH = tl.constexpr(Drawn.FINISH.value)
DRAWN_RANK = tl.constexpr(Drawn.RANK.value)
DRAWN_TOP_TOKENS = tl.constexpr(Drawn.TOP_TOKENS.value)
DRAWN_TOP_LOGPROBS = tl.constexpr(Drawn.TOP_LOGPROBS.value)
DRAWN_GUESSED = tl.constexpr(Drawn.GUESSED.value)
DRAWN_WIDTH = tl.constexpr(Drawn.WIDTH.value)

NON_FINITE = tl.constexpr(rows.NON_FINITE)

BIASES_WIDTH = tl.constexpr(2 * MAX_LOGIT_BIAS)
LOGPROB_IDS_WIDTH = tl.constexpr(MAX_LOGPROB_IDS)

MODE_RAW = tl.constexpr(LogprobsKind.RAW.value)
MODE_PROCESSED = tl.constexpr(LogprobsKind.PROCESSED.value)

FINISH_STOP = tl.constexpr(Finish.STOP.value)
FINISH_LENGTH = tl.constexpr(Finish.LENGTH.value)
