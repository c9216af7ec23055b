"""Runs a model on the staged step, through graphs or tapes where the step is small enough.

A step with prompts takes two passes. The first ends with the last layer that stores state. The second, the tail,
runs only on the tokens whose output is read, each of which attends like a decode.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait.config.spec import ModelSpec
from plait.models import Model
from plait.ops.interface import Ops
from plait.ops.types import Batch, Shape, Table
from plait.protocol.limits import Limits
from plait.runner.embeds import Given
from plait.state.context import StepContext, Views
from plait.state.graphs import bucketed
from plait.state.replays import Outputs, Replays
from plait.state.staging import Staging

Carried = tuple[Tensor, ...]  # each has a row for each token


class Passes:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        views: Views,
        table: Table,
        staging: Staging,
        limits: Limits,
        replayer: type[Replays[Any]],
        spec: ModelSpec,
    ) -> None:
        self._model, self._ops, self._views, self._table, self._staging = model, ops, views, table, staging
        # The layout is still empty, so every token of a captured step is padding.
        kinds, self._replayer = _largest_steps(limits) if replayer.KINDS else [], replayer
        self._most_decodes = {shape.drafts: shape.decodes for shape in kinds}
        allowed = set(limits.graphed_kinds).intersection(replayer.KINDS)
        firsts = [shape for shape in kinds if shape.prompts in allowed and (shape.prompts or spec.task == "generate")]
        self._firsts: Replays[tuple[Carried, StepContext]] = replayer(firsts, self._first)
        self._plain = [shape for shape in firsts if not (shape.prompts or shape.drafts)]
        # A tail has a decode's shape, but belongs to a step with prompts.
        tails = [shape for shape in kinds if not shape.prompts and spec.read_token and True in allowed]
        samples = self._front(bucketed(tails[-1])[-1])[0] if tails else ()
        self._tail_inputs = tuple(torch.zeros_like(sample) for sample in samples)
        in_order = self._in_order = torch.arange(len(samples[0]) if tails else 0, device=table.tokens.device)
        self._tails: Replays[tuple[Tensor, Batch]] = replayer(
            tails, lambda shape: self._tail(self._tail_inputs, in_order[: shape.tokens], shape)
        )

    @property
    def replays(self) -> tuple[int, int]:
        """Of the first passes, and of the tails."""
        return self._firsts.replays, self._tails.replays

    def after_decodes(self, then: Callable[[Tensor, Batch], Outputs]) -> Replays[Outputs]:
        """Replays that go on from the hidden states of each replay of plain decodes."""

        def run(shape: Shape) -> Outputs:
            carried, context = self._firsts.outputs(shape)
            return then(carried[0], context.batch)

        return self._replayer(self._plain, run)

    def run(self, shape: Shape, wanted: int | None, given: Given) -> tuple[Tensor, Batch]:
        """The hidden states and the batch of the `wanted` tokens, or if None of all, both perhaps with padding."""
        if shape.prompts and shape.decodes and self._most_decodes:  # so that the rehearsal has met its kernels
            most = min(self._most_decodes[shape.drafts], shape.tokens)
            shape = replace(shape, decodes=min(1 << (shape.decodes - 1).bit_length(), most))
        carried, context = self._front(shape, given) if given else self._firsts(shape)
        if not shape.prompts:
            return carried[0], context.batch
        if wanted is None:
            return self._model.finish(carried, context), context.batch
        if wanted == 0:
            return carried[0][:0], context.batch
        tokens = self._staging.wanted[:wanted]
        if wanted <= len(self._in_order):
            for tensor, target in zip(carried, self._tail_inputs, strict=True):
                torch.index_select(tensor, 0, tokens, out=target[:wanted])
        shape = Shape(wanted, wanted, False, shape.drafts)
        return self._tails.replay(shape) or self._tail(carried, tokens, shape)

    def _first(self, shape: Shape) -> tuple[Carried, StepContext]:
        """Without prompts every token is wanted, so the tail follows at once."""
        carried, context = self._front(shape)
        return carried if shape.prompts else (self._model.finish(carried, context),), context

    def _front(self, shape: Shape, given: Given | None = None) -> tuple[Carried, StepContext]:
        context = StepContext(self._ops.prepare(self._staging.layout, self._table, shape), self._views, self._table)
        x = self._model.embed(context)
        for first, vectors in given or ():
            x[first : first + len(vectors)] = vectors
        return self._model.forward(x, context), context

    def _tail(self, carried: Carried, tokens: Tensor, shape: Shape) -> tuple[Tensor, Batch]:
        context = StepContext(
            self._ops.prepare(self._staging.wanted_layout, self._table, shape), self._views, self._table
        )
        # As after the embedding, a gather stands between `prepare` and kernels that read the batch before they wait.
        return self._model.finish(tuple(self._ops.gather(x, tokens) for x in carried), context), context.batch


def _largest_steps(limits: Limits) -> list[Shape]:
    """Of each kind. Steps without drafts have graphs of their own, so that an idle drafter costs them nothing."""
    kinds = []
    for drafts in (False, True) if limits.drafts.depth else (False,):
        decodes = limits.decode_tokens if drafts else min(limits.rows, limits.step_tokens)
        kinds.append(Shape(decodes, decodes, False, drafts))
        kinds.append(Shape(limits.graphed_tokens, decodes, True, drafts, keys=limits.graphed_keys))
    return kinds
