"""Drafts with a separate model, whose state lies beside the target's in the same pages.

What it computes for drafts is never kept. It runs the accepted tokens again when it next catches up, in the pass that
also gives the first draft, so nothing of its state has to be moved or folded.
"""

from torch import Tensor

from plait.models import Model
from plait.ops.types import Layout, Paths, Shape
from plait.protocol.limits import GRAPHED_DECODES
from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared
from plait.speculative.growth import Growth, Level
from plait.state.staging import Staging


class Standalone:
    def __init__(self, shared: Shared, model: Model, recurrent: bool) -> None:
        self._shared, self._model, self._grow = shared, model, Growth(shared)
        limits, device, self._branches = shared.limits, shared.table.tokens.device, shared.limits.drafts.branches
        self._tentative = recurrent or self._branches > 1  # without either, a draft's pass is a plain decode
        self._chunks, self._nodes = Staging(limits, device), Staging(limits, device)
        prompts, lacking = Shape(limits.step_tokens, 0, prompts=True), min(limits.step_tokens, GRAPHED_DECODES)
        level = self._level_shape(min(limits.rows * self._branches, limits.decode_tokens))
        self._prompts = shared.graphs(prompts, self._run_prompts)
        self._catch_up = shared.graphs(self._lacking_shape(lacking), self._run_lacking)
        self._levels = shared.graphs(level, self._run_level)

    def propose(self, plan: StepPlan) -> None:
        count = plan.decodes
        if plan.starts:
            self._chunks.send(StepPlan(rows=plan.rows[count:], counts=plan.counts[count:], starts=plan.starts))
            self._prompts(Shape(sum(plan.counts[count:]), 0, prompts=True))
        if not plan.unfollowed:
            return
        self._nodes.send(StepPlan(rows=plan.rows[:count], counts=[self._branches] * count))
        roots = self._catch_up(self._lacking_shape(plan.unfollowed))

        def expand(first: int, sources: Tensor | None) -> Level:
            self._nodes.layout.starts.fill_(first)
            return self._logits(*self._levels(self._level_shape(count * self._branches)), count * self._branches)

        if plan.depth:
            self._grow(plan, self._logits(*roots, count), expand)

    def observe(self, hidden: Tensor, places: Tensor, paths: Paths | None) -> None:
        """It reads tokens only."""

    def _lacking_shape(self, tokens: int) -> Shape:
        return Shape(tokens, tokens, prompts=False, drafts=True, certain=True)

    def _level_shape(self, tokens: int) -> Shape:
        return Shape(tokens, tokens, prompts=False, drafts=self._tentative)

    def _logits(self, hidden: Tensor, places: Tensor, count: int) -> Level:
        return self._model.logits(hidden[:count]), places[:, :count]

    def _run_prompts(self, shape: Shape) -> tuple[()]:
        context = self._shared.context(self._chunks.layout, shape)
        self._model.forward(self._model.embed(context), context)
        return ()

    def _run_lacking(self, shape: Shape) -> tuple[Tensor, Tensor]:
        layout, last = self._shared.ops.catch_up(self._nodes.layout, self._shared.table)
        hidden, places = self._run(layout, shape)
        return self._shared.ops.gather(hidden, last[: shape.tokens]), places.index_select(1, last[: shape.tokens])

    def _run_level(self, shape: Shape) -> tuple[Tensor, Tensor]:
        return self._run(self._nodes.layout, shape)

    def _run(self, layout: Layout, shape: Shape) -> tuple[Tensor, Tensor]:
        context = self._shared.context(layout, shape)
        carried = self._model.forward(self._model.embed(context), context)
        return self._model.finish(carried, context), context.batch.places
