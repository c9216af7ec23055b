"""Turns step plans into work on the device. Neither `forward` nor `sample` waits for it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from plait.layers.kit import Kit
from plait.models import Model
from plait.ops.types import Batch, Masks, Paths, Shape
from plait.protocol.limits import SCORED_AT_ONCE, Limits
from plait.protocol.step import Nodes, Score, StepPlan
from plait.runner.embeds import GivenEmbeds
from plait.runner.passes import Passes
from plait.runner.pending import PendingNodes, PendingStep
from plait.sampling.logprobs import PendingLogprobs, score
from plait.sampling.sampler import Sampler
from plait.speculative.drafter import Drafter, ReadsPrompts, Shared
from plait.speculative.verify import verify
from plait.state.arena import Arena
from plait.state.context import layer_views
from plait.state.graphs import Graphs
from plait.state.ranks import ALONE
from plait.state.replays import Replays
from plait.state.staging import Staging
from plait.state.table import TokenTable
from plait.state.tapes import Tapes
from plait.state.transfer import download, upload

_REPLAYERS: dict[tuple[str, str], type[Replays[Any]]] = {("cuda", "cuda"): Graphs, ("cpu", "cpu"): Tapes}


@dataclass(frozen=True)
class _Samples:
    """Each token of a decode or verify row, and then the last of each prompt that ends in this step."""

    rows: list[int]
    hidden: Tensor
    logits: Tensor
    places: Tensor
    ancestors: Tensor | None  # in trees


@dataclass(frozen=True)
class _Forwarded:
    plan: StepPlan
    samples: _Samples | None
    scores: list[tuple[int, PendingLogprobs]]  # by row
    vectors: tuple[list[int], Tensor] | None
    drawn: Tensor | None = None  # on the host, if a replay has sampled and committed already


class Runner:
    narrows = True  # whether the model's tail skips the tokens whose output nobody reads; off only to measure that

    def __init__(
        self,
        model: Model,
        kit: Kit,
        limits: Limits,
        make_drafter: Callable[[Shared], Drafter] | None = None,
        graphs: bool = True,
    ) -> None:
        self.model, self.ops, self.device, self.limits = model, kit.ops, kit.device, limits
        self.runs_ahead = kit.device.type == "cuda"
        self._stream = torch.cuda.current_stream(kit.device) if kit.device.type == "cuda" else None
        self.arena = Arena(kit.memory, limits.slabs, kit.device)
        self.tables = TokenTable(limits, len(kit.memory.groups), kit.device)
        self._staging, table = Staging(limits, kit.device, kit.spec.read_token == "first"), self.tables.table
        self._sampler = Sampler(kit.ops, table)
        # Only the first rank has the masks, and the others' sums may round differently.
        self._ranks, self._agreed = kit.ranks, kit.together(kit.ranks.broadcast)
        self._forwarded: _Forwarded | None = None
        self._nodes: PendingNodes | None = None
        self._embeds, self._spec = GivenEmbeds(kit.device), kit.spec
        replayer = _REPLAYERS.get((kit.device.type, kit.ops.name), Replays) if graphs else Replays
        views = layer_views(self.arena, self.tables, limits)
        self.passes = Passes(model, kit.ops, views, table, self._staging, limits, replayer, kit.spec)
        self.draws = self.passes.after_decodes(self._draw)
        self._shared = Shared(kit.ops, table, views, self._staging.layout, self._sampler, limits, replayer)
        self.drafter = make_drafter(self._shared) if make_drafter else None
        self._reader = self.drafter if isinstance(self.drafter, ReadsPrompts) else None

    def forward(self, plan: StepPlan) -> None:
        plan, hidden, batch = self.hidden_states(plan)
        plain = not (plan.starts or plan.depth or plan.guided) and self._sampler.needs_only_the_table(plan.rows)
        if plain and (tokens := self.draws.replay(batch.shape)) is not None:
            count = len(plan.rows)
            if self.drafter:
                self.drafter.observe(hidden[:count], batch.places[:, :count], None)
            self._forwarded = _Forwarded(plan, None, [], None, self._staging.receive(tokens[:count]))
            return
        samples = self._samples(plan, hidden, batch) if plan.samples else None
        vectors = (plan.pools, self._pool(plan, hidden, batch)) if plan.pools else None
        self._forwarded = _Forwarded(plan, samples, self._score_prompts(plan, hidden), vectors)

    def nodes(self) -> Nodes | None:
        """The drafts of the guided step that `forward` began. It waits for the drafter, but not for the target."""
        return self._nodes.result() if self._nodes else None

    def sample(self, masks: Masks | None = None) -> PendingStep:
        """Finishes the step that `forward` began."""
        assert self._forwarded is not None
        step, self._forwarded = self._forwarded, None
        plan, logprobs = step.plan, None
        drawn: Tensor | Paths | None = step.drawn
        if samples := step.samples:
            tokens = self._sampler.draw(
                samples.logits, samples.places, samples.rows, plan.longest, samples.ancestors, masks
            )
            tokens = self._agreed(tokens)
            logprobs = self._sampler.score(samples.logits, tokens, samples.rows)
            drawn = self._commit(plan, samples, tokens)
        return PendingStep(self._mark(), drawn, logprobs, step.scores, step.vectors)

    def follow(self, plans: Iterable[StepPlan]) -> None:
        """As a rank other than the first. It too leaves only one step unseen, since host buffers come in pairs."""
        unseen = None
        for plan in plans:
            self.forward(plan)
            if unseen:
                unseen.synchronize()
            unseen = self.sample().done

    def hidden_states(self, plan: StepPlan) -> tuple[StepPlan, Tensor, Batch]:
        """Drafts and runs the model: the plan as it ran, and the wanted tokens' states and batch, perhaps with padding.

        Decode and verify rows are wanted, and each prompt chunk's last token. A step that scores or pools all of a
        prompt, or whose drafter reads it, wants every token. Any other that samples and pools nothing wants none.
        """
        for join in plan.joins:
            self._sampler.join(join.row, join.request)
        narrow = (
            self.narrows
            and self._spec.read_token is not None
            and bool(plan.starts)
            and not plan.scores
            and not self._reader
        )
        self.tables.update(plan)
        self._staging.send(plan, narrow)
        self.arena.copy(plan.loads)
        if self.drafter:
            self.drafter.propose(plan)
            if plan.depth and self._ranks is not ALONE:
                self._agree_on_drafts(plan)
            if plan.depth and not self.runs_ahead:
                plan = _without_filling(plan, self.tables.table.offered.tolist())
                self._staging.send(plan, narrow)
        self._nodes = self._fetch_nodes(plan) if plan.depth and plan.guided else None
        shape = Shape.of(plan)
        wanted = (shape.decodes + len(plan.starts) if plan.samples or plan.pools else 0) if narrow else None
        hidden, batch = self.passes.run(shape, wanted, self._embeds.take(plan))
        if self._reader and plan.starts:
            self._reader.read_prompts(plan, hidden)
        self.arena.copy(plan.saves)
        return plan, hidden, batch

    def _draw(self, hidden: Tensor, batch: Batch) -> Tensor:
        tokens = self._agreed(self._sampler.draw_by_table(self.model.logits(hidden), batch.places))
        self.ops.commit(tokens, batch.places, self.tables.table)
        return tokens

    def _mark(self) -> torch.cuda.Event | None:
        return None if self._stream is None else self._stream.record_event()

    def _draft_cells(self, plan: StepPlan) -> list[tuple[Tensor, tuple[Tensor, ...]]]:
        """Where the table has what `PendingNodes` reads."""
        table, rows = self.tables.table, self._staging.layout.rows[: plan.decodes, None]
        nodes = torch.arange(max(plan.counts[: plan.decodes]), device=self.device)
        slots = table.lengths[rows] - 1 + nodes
        return [(table.offered, (rows,)), (table.tokens, (rows, slots)), (table.parents, (rows, nodes))]

    def _fetch_nodes(self, plan: StepPlan) -> PendingNodes:
        cells = torch.cat([field[index] for field, index in self._draft_cells(plan)], dim=1)
        return PendingNodes(plan.counts[: plan.decodes], download(cells), self._mark())

    def _agree_on_drafts(self, plan: StepPlan) -> None:
        places = self._draft_cells(plan)
        own = [field[index] for field, index in places]
        agreed = self._ranks.broadcast(torch.cat(own, dim=1)).split([part.shape[1] for part in own], dim=1)
        for (field, index), cells in zip(places, agreed, strict=True):
            field[index] = cells

    def _samples(self, plan: StepPlan, hidden: Tensor, batch: Batch) -> _Samples:
        decodes = plan.decodes
        rows = plan.rows[:decodes] + [plan.rows[index] for index in plan.samples[decodes:]]
        if plan.depth:
            rows[:decodes] = [
                row for row, count in zip(rows[:decodes], plan.counts, strict=False) for _ in range(count)
            ]
        chosen = self._staging.sampled[: len(rows)] if plan.starts else slice(len(rows))
        if isinstance(chosen, Tensor):
            hidden, places = self.ops.gather(hidden, chosen), batch.places.index_select(1, chosen)
        else:
            hidden, places = hidden[chosen], batch.places[:, chosen]
        ancestors = batch.ancestors[chosen] if plan.depth and self.limits.drafts.branches > 1 else None
        return _Samples(rows, hidden, self.model.logits(hidden), places, ancestors)

    def _pool(self, plan: StepPlan, hidden: Tensor, batch: Batch) -> Tensor:
        pooled = self.ops.pool(hidden, batch.layout.offsets[: len(plan.rows) + 1], self._spec.pooling.modes)
        return download(self.model.head(pooled))

    def _commit(self, plan: StepPlan, samples: _Samples, tokens: Tensor) -> Tensor | Paths:
        """What the host will read."""
        paths = None
        if plan.depth:
            spans = self._staging.spans[: len(plan.samples) + 1]
            paths = verify(self._shared, tokens, samples.places, spans, plan.decodes)
        else:
            self.ops.commit(tokens, samples.places, self.tables.table)
        if self.drafter:
            self.drafter.observe(samples.hidden, samples.places, paths)
        return Paths(self._staging.receive(paths.cells)) if paths else self._staging.receive(tokens)

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> list[tuple[int, PendingLogprobs]]:
        scores = []
        for span in plan.scores:
            options, first = self._sampler.logprob_options[span.row], span.first
            for targets in upload(np.array(span.targets), self.device).split(SCORED_AT_ONCE):
                logits = self.model.logits(hidden[first : first + len(targets)])
                scores.append((span.row, score(self.ops, logits, targets, [options] * len(targets))))
                first += len(targets)
        return scores


def _without_filling(plan: StepPlan, offered: list[int]) -> StepPlan:
    """A host that does not run ahead can see how many drafts each row got, and spare the model the rest."""
    decodes = plan.decodes
    counts = [min(count, 1 + offered[row]) for row, count in zip(plan.rows[:decodes], plan.counts, strict=False)]
    dropped = sum(plan.counts[:decodes]) - sum(counts)
    scores = [Score(span.row, span.first - dropped, span.targets) for span in plan.scores]
    depth = min(plan.depth, max(counts) - 1)
    return msgspec.structs.replace(plan, counts=counts + plan.counts[decodes:], scores=scores, depth=depth)
