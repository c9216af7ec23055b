"""Drafts with the checkpoint's own prediction layer, which reads each token with the hidden state before it."""

import torch
from torch import Tensor

from plait.layers.prediction import Predictor
from plait.models import Model
from plait.ops.reference.batch import slots_before
from plait.ops.types import Batch, Paths
from plait.protocol.limits import KEPT_STATES
from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared
from plait.speculative.follower import Follower
from plait.state.context import StepContext


class BuiltIn:
    """A ring holds the hidden states at each row's last slots: the target's, and after them the layer's own guesses."""

    def __init__(self, shared: Shared, layer: Predictor, target: Model, width: int, dtype: torch.dtype) -> None:
        self._shared, self._layer, self._target = shared, layer, target
        self._ring = shared.table.tokens.new_zeros(shared.limits.rows + 1, KEPT_STATES, width, dtype=dtype)
        self._depths = torch.arange(shared.limits.drafts.nodes, device=self._ring.device)
        self._follower = Follower(shared, self._run, target.logits, recurrent=False)

    def propose(self, plan: StepPlan) -> None:
        self._follower.propose(plan)

    def read_prompts(self, plan: StepPlan, hidden: Tensor) -> None:
        """The state before a request's first chunk is zero, also where that follows a cache hit."""
        shape, layout, count = self._follower.stage_prompts(plan), self._follower.chunks.layout, len(plan.starts)
        own = hidden[sum(plan.counts[: plan.decodes]) :][: shape.tokens]
        rows, slots, offsets = layout.rows[:count], layout.starts[:count] - 1, layout.offsets[: count + 1]
        before = own.roll(1, 0)
        before[offsets[:-1]] = self._ring[rows, slots % KEPT_STATES]
        before.index_fill_(0, offsets[count - len(plan.joins) : -1].long(), 0)
        self._ring[rows, (slots + offsets.diff()) % KEPT_STATES] = own[offsets[1:] - 1]
        context = self._shared.context(layout, shape)
        self._layer.forward(self._target.embed(context), before, context)

    def observe(self, hidden: Tensor, places: Tensor, paths: Paths | None) -> None:
        if paths is None:
            self._ring[places[0], places[1] % KEPT_STATES] = hidden
        else:  # past a path's end this writes slots that are not read before they are written again
            slots = (paths.roots[:, None] + self._depths) % KEPT_STATES
            self._ring[paths.rows[:, None], slots] = hidden[paths.samples]

    def _run(self, context: StepContext) -> Tensor:
        pause = self._shared.ops.pause
        before: Tensor = pause(self._states_before, context)
        guesses = self._layer.finish(self._layer.forward(self._target.embed(context), before, context), context)
        pause(self._keep, guesses, context.batch)
        return guesses

    def _states_before(self, context: StepContext) -> Tensor:
        rows = context.batch.places[0]
        return self._ring[rows, slots_before(rows, context.batch.slots, context.table) % KEPT_STATES]

    def _keep(self, guesses: Tensor, batch: Batch) -> None:
        self._ring[batch.places[0], batch.slots % KEPT_STATES] = guesses
