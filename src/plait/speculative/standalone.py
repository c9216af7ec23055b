"""Drafts with a separate model, which reads only tokens."""

from torch import Tensor

from plait.models import Model
from plait.ops.types import Paths, Shape
from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared
from plait.speculative.follower import Follower
from plait.state.context import StepContext


class Standalone:
    def __init__(self, shared: Shared, model: Model, recurrent: bool) -> None:
        self._shared, self._model = shared, model
        self._follower = Follower(shared, self._run, model.logits, recurrent)
        largest = Shape(shared.limits.graphed_tokens, 0, prompts=True, keys=shared.limits.graphed_keys)
        self._prompts = shared.replays(largest, self._run_prompts)

    def propose(self, plan: StepPlan) -> None:
        if plan.starts:
            self._prompts(self._follower.stage_prompts(plan))
        self._follower.propose(plan)

    def observe(self, hidden: Tensor, places: Tensor, paths: Paths | None) -> None:
        """It reads tokens only."""

    def _run_prompts(self, shape: Shape) -> tuple[()]:
        context = self._shared.context(self._follower.chunks.layout, shape)
        self._model.forward(self._model.embed(context), context)
        return ()

    def _run(self, context: StepContext) -> Tensor:
        return self._model.finish(self._model.forward(self._model.embed(context), context), context)
