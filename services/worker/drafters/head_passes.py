"""The drafter that runs a draft head: MTP or EAGLE-3.

    step N     forward ─▶ sample ─▶ first pass: the head's KV for every token, and each first draft
    step N+1   a later pass for each further draft ─▶ forward ─▶ ...

Every pass runs over the staged step's own tokens. A later pass has a run for each draft, of which
one more is right each time, so one graph serves them all. The KV that it writes is a guess, and
the step's first pass replaces it.

The head's KV at a position depends on the token after it, which a block's key does not cover. So
the last position of a cached prefix may hold the KV for another next token. That can only make a
draft wrong.
"""

from collections.abc import Iterator
from typing import Any

from sluice.kernels.ops import Ops, Shape
from sluice.kernels.runtime.base import Tensor
from sluice.kernels.state.kv_pool import KvPool
from sluice.services.worker.drafters.heads import DraftHead
from sluice.services.worker.models.decoder import DecoderModel
from sluice.services.worker.models.mixer import ForwardPass
from sluice.services.worker.step.drafter import Drafter, StagedStep
from sluice.services.worker.step.graphs import Graphs, StepFunction
from sluice.shared.speculation import MOST_RUNS_WITH_DRAFTS


class HeadGraphs(Graphs):
    """A step's functions, and those of a draft head."""

    def __init__(self, model: DecoderModel, head: DraftHead, ops: Ops, pool: KvPool) -> None:
        super().__init__(model, ops, pool)
        self.head = head
        self.draft_logits: Tensor = None
        self._mixed: list[Tensor] = []
        self._most_tokens = min(ops.rows.bounds.runs, MOST_RUNS_WITH_DRAFTS)

    def fill(self, shape: Shape) -> None:
        """After the draws, only write the head's KV."""
        self._run(self._fill, *shape)

    def draft(self, shape: Shape, runs: int, is_first: bool) -> None:
        """Make one more draft for every row: its first after the draws, or else before forward."""
        self._run(self._mix, is_first, shape)
        self._run(self._choose, is_first, runs)

    def allocate(self) -> None:
        super().allocate()
        self.ops.heads.hold_progress()
        for _ in self.ops.adapters.modes():
            for function, args in self._head_functions():
                function(*args)

    def _functions(self) -> Iterator[tuple[StepFunction, tuple[Any, ...]]]:
        yield from super()._functions()
        yield from self._head_functions()

    def _head_functions(self) -> Iterator[tuple[StepFunction, tuple[Any, ...]]]:
        shapes, run_counts = self.ops.shapes()
        sizes = [shape.tokens for shape in shapes if shape.kind == "mixed"]
        padded = min((size for size in sizes if size >= self._most_tokens), default=1)
        for shape in shapes:
            yield self._fill, tuple(shape)
        for is_first in (True, False):
            for shape in shapes:
                if shape.tokens <= padded:
                    yield self._mix, (is_first, shape)
            for runs in run_counts:
                if runs <= padded:
                    yield self._choose, (is_first, runs)

    def _fill(self, tokens: int, kind: Any) -> None:
        self.ops.heads.swap_progress()
        self.head.fill(self._pass(Shape(tokens, kind)), self.head.from_model(self.ops, tokens))
        self.ops.heads.swap_progress()

    def _mix(self, is_first: bool, shape: Shape) -> None:
        ops, head = self.ops, self.head
        if is_first:
            ops.heads.swap_progress()  # until `_choose` has ended
            self._mixed = head.mix(self._pass(shape), head.from_model(ops, shape.tokens))
        else:
            self._mixed = head.mix(self._pass(shape), ops.heads.carried(shape.tokens, head.width))

    def _choose(self, is_first: bool, runs: int) -> None:
        ops, head = self.ops, self.head
        normed, carried = head.finish(ops, *ops.last_tokens(self._mixed, runs))
        self.draft_logits = ops.logits(normed, head.head or self.model.head._replace(lora=None))
        ops.heads.choose(self.draft_logits, carried, head.columns, is_first)
        if is_first:
            ops.heads.swap_progress()

    def _pass(self, shape: Shape) -> ForwardPass:
        return ForwardPass(self.ops, self.ops.prepare(shape, self.pool))


class HeadDrafter(Drafter):
    """Runs a head's passes around each step."""

    def __init__(self, graphs: HeadGraphs) -> None:
        self._graphs = graphs

    def before_forward(self, staged: StagedStep) -> None:
        ops = self._graphs.ops
        ops.heads.hold_progress()
        if (passes := staged.step.most_drafts - 1) > 0:
            for _ in range(passes):
                self._graphs.draft(staged.shape, staged.runs, is_first=False)
            ops.stage(staged.step)  # the CPU reads the step's ids as it is staged

    def after_draws(self, staged: StagedStep, depth: int) -> None:
        if depth:
            self._graphs.draft(staged.shape, staged.runs, is_first=True)
        else:
            self._graphs.fill(staged.shape)
