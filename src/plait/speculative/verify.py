"""The one rule: the target samples at every node, and a draft is kept if it is what was sampled at its parent."""

from torch import Tensor

from plait.ops.types import Paths
from plait.speculative.drafter import Shared


def verify(shared: Shared, sampled: Tensor, places: Tensor, spans: Tensor, decodes: int) -> Paths:
    """Commits each sequence's path: its tokens, its keys and its recurrent state. The first `decodes` had drafts."""
    ops, drafts = shared.ops, shared.limits.drafts
    paths = ops.accept(sampled, places, spans, shared.table, drafts.nodes)
    drafted = Paths(paths.cells[:decodes])
    if drafts.branches > 1:  # a chain's keys are already in place
        for stack in shared.views.kv_stacks:
            ops.move(stack, drafted)
    for states, tails in shared.views.recurrent_stacks:
        ops.fold(states, tails, drafted)
    return paths
