"""What the runner asks of a drafter, and what it lends one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from plait.ops.interface import Ops
from plait.ops.types import Layout, Paths, Shape, Table
from plait.protocol.limits import Limits
from plait.protocol.step import StepPlan
from plait.sampling.sampler import Sampler
from plait.state.context import StepContext, Views
from plait.state.replays import Outputs, Replays


class Drafter(Protocol):
    """Neither call may wait for the device. Whatever it proposes, the target's tokens stay the same."""

    def propose(self, plan: StepPlan) -> None:
        """Comes before the target's pass in every step.

        At a depth above 0, it puts `Drafts.count` valid tokens after each decode row's known ones, and their parents in
        the table. Parents come before their children, and better drafts first, since a row may verify only some.
        """
        ...

    def observe(self, hidden: Tensor, places: Tensor, paths: Paths | None) -> None:
        """The target's hidden state at each of the step's samples; and in a step with drafts, what was kept."""
        ...


@runtime_checkable
class ReadsPrompts(Protocol):
    """A drafter for which the target runs its last layers on every token of a prompt."""

    def read_prompts(self, plan: StepPlan, hidden: Tensor) -> None:
        """Comes after the target's pass in a step with prompts, with the hidden state of each of its tokens."""
        ...


@dataclass(frozen=True)
class Shared:
    """What a drafter shares with its target."""

    ops: Ops
    table: Table
    views: Views
    layout: Layout  # of the target's step
    sampler: Sampler
    limits: Limits
    replayer: type[Replays[Any]]

    def context(self, layout: Layout, shape: Shape) -> StepContext:
        return StepContext(self.ops.prepare(layout, self.table, shape), self.views, self.table)

    def replays(self, largest: Shape, run: Callable[[Shape], Outputs]) -> Replays[Outputs]:
        wanted = largest.prompts in self.limits.graphed_kinds and largest.prompts in self.replayer.KINDS
        return self.replayer([largest] * wanted, run)
