"""The vectors that requests bring in place of their prompts' embeddings."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.protocol.step import StepPlan
from plait.state.transfer import upload

Given = list[tuple[int, Tensor]]  # the step's token from which each replaces them


class GivenEmbeds:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rows: dict[int, NDArray[np.float32]] = {}  # until their prompts have run

    def take(self, plan: StepPlan) -> Given:
        for join in plan.joins:
            self._rows.pop(join.row, None)
            if (embeds := join.request.embeds) is not None:
                self._rows[join.row] = np.frombuffer(embeds, np.float32).reshape(len(join.request.prompt), -1)
        if not self._rows:
            return []
        given, firsts = [], list(accumulate(plan.counts, initial=0))
        for index, start in enumerate(plan.starts, plan.decodes):
            if (vectors := self._rows.get(row := plan.rows[index])) is not None:
                end = start + plan.counts[index]
                given.append((firsts[index], upload(vectors[start:end].copy(), self._device)))
                if end >= len(vectors):
                    del self._rows[row]
        return given
