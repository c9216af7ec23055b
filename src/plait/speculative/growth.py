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
        """Each level continues from the best children of the one before; the best of all children are verified.

        Every child is a candidate, numbered as it is found, after the root. The table holds only the frontiers while
        the tree grows, and in the end only the candidates that were kept. Tensors have a row for each sequence.
        """
        drafts, rows = self._shared.limits.drafts, self._shared.layout.rows[: plan.decodes]
        width, sequences = drafts.branches, torch.arange(len(rows), device=rows.device)[:, None]
        frontier = torch.zeros_like(sequences)  # its candidates
        frontier_scores, ancestors = frontier.float(), frontier + 1  # the latter as bits of the table's nodes
        tokens, scores, parents = frontier, frontier_scores, frontier  # of all candidates
        for depth in range(1, plan.depth + 1):
            children, logprobs = self._best_children(plan, level, ancestors)
            child_scores, known = frontier_scores.repeat_interleave(width, dim=1) + logprobs, tokens.shape[1]
            tokens, scores = torch.cat([tokens, children], dim=1), torch.cat([scores, child_scores], dim=1)
            parents = torch.cat([parents, frontier.repeat_interleave(width, dim=1)], dim=1)
            if depth < plan.depth:
                frontier_scores, best = child_scores.topk(width)
                first, sources = drafts.expanded(depth), best // width  # the latter index the old frontier
                nodes = self._write(rows, first, children.gather(1, best), sources + max(first - width, 0))
                level = expand(first, (sources + sequences * frontier.shape[1]).flatten())
                frontier, ancestors = known + best, ancestors.gather(1, sources) | 1 << nodes

        ranked = scores.argsort(dim=1, descending=True, stable=True)  # no child scores above its parent
        kept, node_of = ranked[:, 1 : 1 + drafts.count(plan.depth)], ranked.argsort(dim=1)
        self._write(rows, 1, tokens.gather(1, kept), node_of.gather(1, parents.gather(1, kept)))

    def _best_children(self, plan: StepPlan, level: Level, ancestors: Tensor) -> tuple[Tensor, Tensor]:
        """Of each node of a level in turn, with their log-probabilities once the noise is added."""
        shared, (logits, places), (count, nodes) = self._shared, level, ancestors.shape
        rows = [row for row in plan.rows[:count] for _ in range(nodes)]
        scores = shared.sampler.adjust(logits, places, rows, plan.longest, ancestors.flatten())
        noisy = shared.ops.perturb(scores, places, shared.table)
        logprobs, children = shared.ops.logprobs(noisy, places[:0].T, shared.limits.drafts.branches)
        return children.view(count, -1), logprobs.view(count, -1)

    def _write(self, rows: Tensor, first: int, tokens: Tensor, parents: Tensor) -> Tensor:
        """Puts nodes into the table from `first` on, and gives their numbers."""
        table, rows = self._shared.table, rows[:, None]
        nodes = torch.arange(first, first + tokens.shape[1], device=rows.device)
        table.tokens[rows, table.lengths[rows] - 1 + nodes], table.parents[rows, nodes] = tokens.int(), parents.int()
        return nodes
