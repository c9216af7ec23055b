"""A step that the device may still be running, and the reading of its results."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.ops.types import Paths
from plait.protocol.request import Logprob
from plait.protocol.step import Nodes, StepResult
from plait.sampling.logprobs import PendingLogprobs


@dataclass(frozen=True)
class PendingNodes:
    counts: list[int]
    cells: Tensor  # on the host, for each row: its offered drafts, its nodes' tokens, their parents
    done: torch.cuda.Event | None

    def result(self) -> Nodes:
        if self.done is not None:
            self.done.synchronize()
        tokens, parents = self.cells[:, 1:].chunk(2, dim=1)
        return Nodes(self.counts, self.cells[:, 0].tolist(), tokens.tolist(), parents.tolist())


@dataclass(frozen=True)
class PendingStep:
    done: torch.cuda.Event | None
    drawn: Tensor | Paths | None  # on the host: a token for each sample, or in a step with drafts its path
    logprobs: tuple[list[int], PendingLogprobs] | None  # at each node of the rows that asked, and whose each is
    scores: list[tuple[int, PendingLogprobs]]  # of prompts, by row
    vectors: tuple[list[int], Tensor] | None  # on the host: one for each sequence, and which are wanted

    def result(self) -> StepResult:
        """Waits for the step."""
        if self.done is not None:
            self.done.synchronize()
        scores: dict[int, list[Logprob]] = defaultdict(list)
        for row, pending in self.scores:
            scores[row] += pending.read()
        vectors = [row.tobytes() for row in self.vectors[1].numpy()[self.vectors[0]]] if self.vectors else []
        if self.drawn is None:
            return StepResult([], {}, scores, vectors=vectors)
        logprobs: dict[int, list[Logprob]] = defaultdict(list)
        if self.logprobs:
            for row, entry in zip(self.logprobs[0], self.logprobs[1].read(), strict=True):
                logprobs[row].append(entry)
        if isinstance(self.drawn, Tensor):
            return StepResult(self.drawn.numpy()[:, None].tolist(), logprobs, scores, vectors=vectors)
        if logprobs:
            logprobs = {
                row: [logprobs[row][n] for n in path] for row, _, path in self.drawn.listed() if row in logprobs
            }
        return StepResult(self.drawn.tokens(), logprobs, scores, self.drawn.offered.tolist(), vectors)
