"""Turns step plans into work on the device. Neither `forward` nor `sample` waits for it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait.layers.kit import Kit
from plait.models import Model
from plait.ops.types import Shape
from plait.protocol.limits import Limits
from plait.protocol.request import Logprob
from plait.protocol.step import StepPlan, StepResult
from plait.runner.graphs import graph_shapes
from plait.runner.passes import Passes
from plait.runner.staging import Staging
from plait.sampling.logprobs import PendingLogprobs, score
from plait.sampling.sampler import Draws, Sampler
from plait.state.arena import Arena
from plait.state.context import layer_views
from plait.state.table import TokenTable
from plait.state.transfer import upload

SCORED_AT_ONCE = 128  # prompt positions; a whole prompt times the vocabulary would not fit


@dataclass(frozen=True)
class _Forwarded:
    plan: StepPlan
    logits: tuple[Tensor, Tensor] | None  # with their places; None if no sequence samples
    scores: list[tuple[int, PendingLogprobs]]  # by row


@dataclass(frozen=True)
class PendingStep:
    done: torch.cuda.Event | None
    draws: Draws | None  # with its tokens on the host
    scores: list[tuple[int, PendingLogprobs]]

    def result(self) -> StepResult:
        """Waits for the step."""
        if self.done is not None:
            self.done.synchronize()
        scores: dict[int, list[Logprob]] = defaultdict(list)
        for row, pending in self.scores:
            scores[row] += pending.read()
        if self.draws is None:
            return StepResult([], {}, scores)
        entries = self.draws.logprobs.read() if self.draws.logprobs else []
        logprobs = {row: [entry] for row, entry in zip(self.draws.scored_rows, entries, strict=True)}
        return StepResult(self.draws.tokens[:, None].tolist(), logprobs, scores)


class Runner:
    narrows = True  # whether the model's tail skips the tokens whose output nobody reads; off only to measure that

    def __init__(self, model: Model, kit: Kit, limits: Limits) -> None:
        self.model, self.ops, self.device, self.limits = model, kit.ops, kit.device, limits
        self.runs_ahead = kit.device.type == "cuda"
        self.arena = Arena(kit.memory, limits.slabs, kit.device)
        self.tables = TokenTable(limits, len(kit.memory.groups), kit.device)
        self._staging = Staging(limits, kit.device)
        self._sampler = Sampler(kit.ops, self.tables.table)
        self._forwarded: _Forwarded | None = None
        graphed = graph_shapes(limits) if kit.device.type == "cuda" and kit.ops.name == "cuda" else []
        views = layer_views(self.arena, self.tables)
        self.passes = Passes(model, kit.ops, views, self.tables.table, self._staging, graphed)

    def forward(self, plan: StepPlan) -> None:
        hidden, places = self.hidden_states(plan)
        logits = None
        if samples := len(plan.samples):
            if plan.starts or self.limits.drafts:
                wanted = self._staging.sampled[:samples]
                logits = self.model.logits(self.ops.gather(hidden, wanted)), places.index_select(1, wanted)
            else:
                logits = self.model.logits(hidden[:samples]), places[:, :samples]
        self._forwarded = _Forwarded(plan, logits, self._score_prompts(plan, hidden))

    def sample(self, masks: Tensor | None = None) -> PendingStep:
        """Finishes the step that `forward` began. `masks` has a row of bits for each sample: its allowed tokens."""
        assert self._forwarded is not None
        step, self._forwarded = self._forwarded, None
        draws = None
        if step.logits is not None:
            rows = [step.plan.rows[index] for index in step.plan.samples]
            draws = self._sampler.sample(*step.logits, rows, step.plan.longest, masks)
            draws = Draws(self._staging.receive(draws.tokens), draws.scored_rows, draws.logprobs)
        done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        return PendingStep(done, draws, step.scores)

    def hidden_states(self, plan: StepPlan) -> tuple[Tensor, Tensor]:
        """Runs the model: [wanted tokens, hidden] and their places, both perhaps with padding.

        Decode and verify rows are wanted, and each prompt chunk's last token. A step that scores a prompt wants
        every token, and one that samples nothing wants none.
        """
        for join in plan.joins:
            self._sampler.join(join.row, join.request)
        shape = Shape(sum(plan.counts), sum(plan.counts[: plan.decodes]), bool(plan.starts), self.limits.drafts > 0)
        wanted = None
        if self.narrows and shape.prompts and not plan.scores:
            wanted = shape.decodes + len(plan.starts) if plan.samples else 0
        self.tables.update(plan)
        self._staging.send(plan, narrow=bool(wanted))
        self.arena.copy(plan.loads)
        outputs = self.passes.run(shape, wanted)
        self.arena.copy(plan.saves)
        return outputs

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> list[tuple[int, PendingLogprobs]]:
        scores = []
        for span in plan.scores:
            options, first = self._sampler.logprob_options[span.row], span.first
            for targets in upload(np.array(span.targets), self.device).split(SCORED_AT_ONCE):
                logits = self.model.logits(hidden[first : first + len(targets)])
                scores.append((span.row, score(self.ops, logits, targets, [options] * len(targets))))
                first += len(targets)
        return scores
