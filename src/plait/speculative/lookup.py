"""Drafts from the request's own tokens: what followed the last time that they ended like this."""

from torch import Tensor

from plait.ops.types import Paths
from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared


class Lookup:
    def __init__(self, shared: Shared, matches: range) -> None:
        self._shared, self._matches = shared, matches

    def propose(self, plan: StepPlan) -> None:
        if plan.depth:
            shared = self._shared
            shared.ops.look_up(shared.layout.rows[: plan.decodes], shared.table, plan.depth, self._matches)

    def observe(self, hidden: Tensor, places: Tensor, paths: Paths | None) -> None:
        """The table already has all that it reads."""
