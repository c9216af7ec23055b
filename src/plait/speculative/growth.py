"""Turns a draft model's logits into a chain or a tree, a level at a time.

Drafts are drawn with the noise that the target will use, so they match wherever the two models are close.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared

Level = tuple[Tensor, Tensor]  # the logits after each of a level's nodes, row by row, and their places
# Runs the nodes that the table has from this one on. In a tree, it is told which of the last level's each follows.
Expand = Callable[[int, Tensor | None], Level]


class Growth:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._drafts = replace(shared.table, lengths=torch.zeros_like(shared.table.lengths))  # they lengthen no row

    def __call__(self, plan: StepPlan, roots: Level, expand: Expand) -> None:
        (self._chain if self._shared.limits.drafts.branches == 1 else self._tree)(plan, roots, expand)

    def _chain(self, plan: StepPlan, level: Level, expand: Expand) -> None:
        shared, rows = self._shared, plan.rows[: plan.decodes]
        for node in range(plan.depth):
            logits, places = expand(node, None) if node else level
            shared.ops.commit(shared.sampler.draw(logits, places, rows, plan.longest), places, self._drafts)

    def _tree(self, plan: StepPlan, level: Level, expand: Expand) -> None:
        """Each level continues from the best children of the one before; the best of all children are verified."""
        ops, table, drafts = self._shared.ops, self._shared.table, self._shared.limits.drafts
        count, width, (logits, places) = plan.decodes, drafts.branches, level
        rows = self._shared.layout.rows[:count, None]
        roots, sequences = table.lengths[rows] - 1, torch.arange(count, device=rows.device)[:, None]

        def write(first: int, tokens: Tensor, parents: Tensor) -> Tensor:
            nodes = torch.arange(first, first + tokens.shape[1], device=rows.device)
            table.tokens[rows, roots + nodes], table.parents[rows, nodes] = tokens.int(), parents.int()
            return nodes

        # Candidate 0 is the root. Of the frontier: its candidates, their scores, and the ancestors in the table.
        frontier = torch.zeros_like(sequences)
        scores, ancestors = frontier.float(), frontier + 1
        found: list[tuple[Tensor, Tensor, Tensor]] = [(frontier, scores, frontier)]  # tokens, scores and parents
        for depth in range(1, plan.depth + 1):
            owners = [row for row in plan.rows[:count] for _ in range(frontier.shape[1])]
            adjusted = self._shared.sampler.adjust(logits, places, owners, plan.longest, ancestors.flatten())
            values, ids = ops.logprobs(ops.perturb(adjusted, places, table), places[:0].T, width)
            tokens, scores = ids.view(count, -1), (scores[..., None] + values.view(count, -1, width)).flatten(1)
            earlier = sum(level[0].shape[1] for level in found)
            found.append((tokens, scores, frontier.repeat_interleave(width, dim=1)))
            if depth == plan.depth:
                break
            scores, best = scores.topk(width)
            first, sources = drafts.expanded(depth), best // width
            nodes = write(first, tokens.gather(1, best), sources + max(first - width, 0))
            logits, places = expand(first, (sources + sequences * frontier.shape[1]).flatten())
            frontier, ancestors = best + earlier, ancestors.gather(1, sources) | 1 << nodes

        tokens, scores, parents = (torch.cat(column, dim=1) for column in zip(*found, strict=True))
        order = scores.argsort(dim=1, descending=True, stable=True)  # no child scores above its parent
        kept = order[:, 1 : 1 + drafts.count(plan.depth)]
        write(1, tokens.gather(1, kept), order.argsort(dim=1).gather(1, parents.gather(1, kept)))
