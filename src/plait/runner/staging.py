"""Carries each step's layout to the device, and its tokens back."""

from itertools import accumulate

import torch
from torch import Tensor

from plait.config.memory import round_up
from plait.ops.types import Layout
from plait.protocol.step import StepPlan


class Staging:
    """Host buffers are doubled: a step is staged while the one before it may not have started."""

    def __init__(self, rows: int, device: torch.device) -> None:
        shape, pinned = (5, round_up(rows + 1, 16)), device.type == "cuda"
        self._inputs = [torch.zeros(shape, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._arrays = [tensor.numpy() for tensor in self._inputs]
        self._outputs = [torch.zeros(rows, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._turn = 0
        self._device = torch.zeros(shape, dtype=torch.int32, device=device)
        sizes, row_ids, starts, offsets, self.sampled = self._device  # the last: tokens whose logits are wanted
        self.layout = Layout(sizes[:3], row_ids[:rows], starts[:rows], offsets[: rows + 1])

    def send(self, plan: StepPlan) -> None:
        self._turn ^= 1
        sizes, rows, starts, offsets, sampled = self._arrays[self._turn]
        sequences, decodes = len(plan.rows), plan.decodes
        ends = list(accumulate(plan.counts, initial=0))
        sizes[:3] = sequences, decodes, ends[decodes]
        rows[:sequences] = plan.rows
        starts[decodes:sequences] = plan.starts
        offsets[: sequences + 1] = ends
        # A verify row samples after its root, a prompt after its last token.
        sampled[: len(plan.samples)] = [ends[i] if i < decodes else ends[i + 1] - 1 for i in plan.samples]
        self._device.copy_(self._inputs[self._turn], non_blocking=True)

    def receive(self, tokens: Tensor) -> Tensor:
        """A host copy that may be read once the device has passed this point."""
        return self._outputs[self._turn][: len(tokens)].copy_(tokens, non_blocking=True)
