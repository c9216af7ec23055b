"""Drafts with a model whose state lies beside the target's in the same pages.

What it computes for drafts is never kept. It runs the accepted tokens again when it next catches up, in the pass that
also gives the first draft, so nothing of its state has to be moved or folded.
"""

from collections.abc import Callable

from torch import Tensor

from plait.ops.types import Shape
from plait.protocol.limits import GRAPHED_DECODES
from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared
from plait.speculative.growth import Growth, Level
from plait.state.context import StepContext
from plait.state.staging import Staging


class Follower:
    """`run` gives the hidden states of a pass's tokens. The prompts are for its owner to run, from `chunks`."""

    def __init__(
        self, shared: Shared, run: Callable[[StepContext], Tensor], logits: Callable[[Tensor], Tensor], recurrent: bool
    ) -> None:
        self._shared, self._run, self._logits, self._grow = shared, run, logits, Growth(shared)
        limits, device, self._branches = shared.limits, shared.table.tokens.device, shared.limits.drafts.branches
        self._tentative = recurrent or self._branches > 1  # without either, a draft's pass is a plain decode
        self.chunks, self._nodes = Staging(limits, device), Staging(limits, device)
        level = self._level_shape(min(limits.rows * self._branches, limits.decode_tokens))
        self._catch_up = shared.replays(
            self._lacking_shape(min(limits.step_tokens, GRAPHED_DECODES)), self._run_lacking
        )
        self._levels = shared.replays(level, self._run_level)

    def stage_prompts(self, plan: StepPlan) -> Shape:
        own = StepPlan(rows=plan.rows[plan.decodes :], counts=plan.counts[plan.decodes :], starts=plan.starts)
        self.chunks.send(own)
        return Shape.of(own)

    def propose(self, plan: StepPlan) -> None:
        if not plan.unfollowed:
            return
        count = plan.decodes
        self._nodes.send(StepPlan(rows=plan.rows[:count], counts=[self._branches] * count))
        roots = self._catch_up(self._lacking_shape(plan.unfollowed))

        def expand(first: int, sources: Tensor | None) -> Level:
            self._nodes.layout.starts.fill_(first)
            return self._level(*self._levels(self._level_shape(count * self._branches)), count * self._branches)

        if plan.depth:
            self._grow(plan, self._level(*roots, count), expand)

    def _lacking_shape(self, tokens: int) -> Shape:
        return Shape(tokens, tokens, prompts=False, drafts=True, certain=True)

    def _level_shape(self, tokens: int) -> Shape:
        return Shape(tokens, tokens, prompts=False, drafts=self._tentative)

    def _level(self, hidden: Tensor, places: Tensor, count: int) -> Level:
        return self._logits(hidden[:count]), places[:, :count]

    def _run_lacking(self, shape: Shape) -> tuple[Tensor, Tensor]:
        layout, last = self._shared.ops.catch_up(self._nodes.layout, self._shared.table)
        context, last = self._shared.context(layout, shape), last[: shape.tokens]
        ops = self._shared.ops
        return ops.gather(self._run(context), last), ops.pause(context.batch.places.index_select, 1, last)

    def _run_level(self, shape: Shape) -> tuple[Tensor, Tensor]:
        context = self._shared.context(self._nodes.layout, shape)
        return self._run(context), context.batch.places
