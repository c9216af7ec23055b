"""Drafts with an assistant that reads the target's cache and hidden state, and keeps no state of its own."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from plait.models import Assistant, Model
from plait.ops.types import Layout, Paths, Shape
from plait.protocol.step import StepPlan
from plait.speculative.drafter import Shared
from plait.speculative.growth import Growth, Level
from plait.state.graphs import bucketed
from plait.state.staging import Staging


class Assisted:
    """Every draft attends from the position of the last token that the target has computed, and sees no other draft."""

    def __init__(self, shared: Shared, assistant: Assistant, target: Model, width: int, dtype: torch.dtype) -> None:
        self._shared, self._assistant, self._target, self._grow = shared, assistant, target, Growth(shared)
        limits, device, self._branches = shared.limits, shared.table.tokens.device, shared.limits.drafts.branches
        # By the nodes that a row brings: its root alone, or a level of a tree.
        largest = {nodes: self._shape(limits.rows, nodes) for nodes in {1, self._branches}}
        most = max(largest[self._branches].tokens, bucketed(largest[self._branches])[-1].tokens)
        self._latest = torch.zeros(limits.rows + 1, width, dtype=dtype, device=device)  # the target's state, by row
        self._hidden = self._latest.new_zeros(most, width)  # what a pass reads and then replaces, by token
        self._stagings = {nodes: Staging(limits, device) for nodes in largest}
        self._graphs = {
            nodes: shared.replays(shape, partial(self._pass, self._stagings[nodes].layout))
            for nodes, shape in largest.items()
        }

    def propose(self, plan: StepPlan) -> None:
        if not plan.depth:
            return
        count = plan.decodes
        for nodes, staging in self._stagings.items():
            staging.send(StepPlan(rows=plan.rows[:count], counts=[nodes] * count))

        def run(nodes: int) -> Level:
            read, places = self._graphs[nodes](self._shape(count, nodes))
            return self._assistant.logits(read[: count * nodes]), places[:, : count * nodes]

        def expand(first: int, sources: Tensor | None) -> Level:
            if sources is not None:
                self._hidden[: len(sources)] = self._hidden[sources]
            self._stagings[self._branches].layout.starts.fill_(first)
            return run(self._branches)

        torch.index_select(self._latest, 0, self._shared.layout.rows[:count], out=self._hidden[:count])
        self._grow(plan, run(1), expand)

    def observe(self, hidden: Tensor, places: Tensor, paths: Paths | None) -> None:
        if paths is None:
            self._latest[places[0]] = hidden
        else:
            self._latest[paths.rows] = self._shared.ops.gather(hidden, paths.last_samples)

    def _shape(self, rows: int, nodes: int) -> Shape:
        tokens = min(rows * nodes, self._shared.limits.decode_tokens)
        return Shape(tokens, tokens, prompts=False, drafts=nodes > 1)

    def _pass(self, layout: Layout, shape: Shape) -> tuple[Tensor, Tensor]:
        shared, hidden = self._shared, self._hidden[: shape.tokens]
        places = shared.ops.prepare(layout, shared.table, shape).places
        context = shared.context(layout, replace(shape, frozen=True))
        read, following = self._assistant(self._target.embed(context), hidden, context)
        shared.ops.pause(Tensor.copy_, hidden, following)
        return read, places
