"""Carries each step's layout to the device, and its tokens back."""

from itertools import accumulate

import torch
from torch import Tensor

from plait.config.memory import round_up
from plait.ops.types import Layout
from plait.protocol.limits import Limits
from plait.protocol.step import StepPlan


class Staging:
    """Host buffers are doubled: a step is staged while the one before it may not have started."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        rows, pinned = limits.rows, device.type == "cuda"
        shape = (9, round_up(rows * (1 + limits.drafts) + 1, 16))
        self._inputs = [torch.zeros(shape, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._arrays = [tensor.numpy() for tensor in self._inputs]
        self._outputs = [torch.zeros(rows, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._turn = 0
        self._device = torch.zeros(shape, dtype=torch.int32, device=device)
        # `wanted`: the step's tokens whose output is read. `sampled`: the model's outputs whose logits are.
        row_ids, self.sampled, self.wanted, *layouts = self._device
        self.layout, self.wanted_layout = (
            Layout(sizes[:3], row_ids[:rows], starts[:rows], offsets[: rows + 1])
            for sizes, starts, offsets in (layouts[:3], layouts[3:])
        )

    def send(self, plan: StepPlan, narrow: bool) -> None:
        """If `narrow`, only the last token of each prompt chunk is wanted, beside the decode and verify rows."""
        self._turn ^= 1
        rows, sampled, wanted, sizes, starts, offsets, few_sizes, few_starts, few_offsets = self._arrays[self._turn]
        sequences, decodes = len(plan.rows), plan.decodes
        ends = list(accumulate(plan.counts, initial=0))
        sizes[:3] = sequences, decodes, ends[decodes]
        rows[:sequences] = plan.rows
        starts[decodes:sequences] = plan.starts
        offsets[: sequences + 1] = ends
        if narrow:
            kept = [*range(ends[decodes]), *(end - 1 for end in ends[decodes + 1 :])]
            wanted[: len(kept)] = kept
            ends[decodes:] = range(ends[decodes], len(kept) + 1)
            few_sizes[:3] = sequences, decodes, len(kept)
            few_starts[decodes:sequences] = starts[decodes:sequences] + plan.counts[decodes:] - 1
            few_offsets[: sequences + 1] = ends
        # A verify row samples after its root, a prompt after its last token.
        sampled[: len(plan.samples)] = [ends[i] if i < decodes else ends[i + 1] - 1 for i in plan.samples]
        self._device.copy_(self._inputs[self._turn], non_blocking=True)

    def receive(self, tokens: Tensor) -> Tensor:
        """A host copy that may be read once the device has passed this point."""
        return self._outputs[self._turn][: len(tokens)].copy_(tokens, non_blocking=True)
