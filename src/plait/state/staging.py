"""Carries each step's layout to the device, and its tokens back."""

from itertools import accumulate

import torch
from torch import Tensor

from plait.config.memory import round_up
from plait.ops.types import Layout, Paths
from plait.protocol.limits import Limits
from plait.protocol.step import StepPlan


class Staging:
    """Host buffers are doubled: a step is staged while the one before it may not have started."""

    def __init__(self, limits: Limits, device: torch.device, wants_first: bool = False) -> None:
        """An encoder `wants_first` tokens where others want the last. It has no use for their positions."""
        self._wants_first = wants_first
        rows, pinned = limits.rows, device.type == "cuda"
        sizes = [round_up(limits.decode_tokens + rows, 16)] * 2 + [round_up(rows + 1, 16)] * 8
        self._inputs = [torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._arrays = [[part.numpy() for part in tensor.split(sizes)] for tensor in self._inputs]
        returned = rows * (Paths.FIELDS + 2 * limits.drafts.nodes)
        self._outputs = [torch.zeros(returned, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._turn = 0
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        # `wanted`: the step's tokens whose output is read. `sampled`: the model's outputs whose logits are.
        # `spans`: where each sequence's begin among the latter.
        self.sampled, self.wanted, self.spans, row_ids, *layouts = self._device.split(sizes)
        self.layout, self.wanted_layout = (
            Layout(sizes[:3], row_ids[:rows], starts[:rows], offsets[: rows + 1])
            for sizes, starts, offsets in (layouts[:3], layouts[3:])
        )

    def send(self, plan: StepPlan, narrow: bool = False) -> None:
        """If `narrow`, only the last token of each prompt chunk is wanted, beside the decode and verify rows."""
        self._turn ^= 1
        sampled, wanted, spans, rows, sizes, starts, offsets, few_sizes, few_starts, few_offsets = self._arrays[
            self._turn
        ]
        sequences, decodes = len(plan.rows), plan.decodes
        ends = list(accumulate(plan.counts, initial=0))
        sizes[:3] = sequences, decodes, ends[decodes]
        rows[:sequences] = plan.rows
        starts[:decodes] = few_starts[:decodes] = 0
        starts[decodes:sequences] = plan.starts
        offsets[: sequences + 1] = ends
        if narrow:
            kept = [*range(ends[decodes]), *(end - 1 for end in ends[decodes + 1 :])]
            wanted[: len(kept)] = ends[:-1] if self._wants_first else kept
            ends[decodes:] = range(ends[decodes], len(kept) + 1)
            few_sizes[:3] = sequences, decodes, len(kept)
            few_starts[decodes:sequences] = starts[decodes:sequences] + plan.counts[decodes:] - 1
            few_offsets[: sequences + 1] = ends
        if plan.samples and (plan.starts or plan.depth):  # else every token is sampled, in order
            # A verify row samples at each node, a prompt after its last token.
            chosen = [*range(ends[decodes]), *(ends[index + 1] - 1 for index in plan.samples[decodes:])]
            sampled[: len(chosen)] = chosen
            spans[: len(plan.samples) + 1] = [*ends[:decodes], *range(ends[decodes], len(chosen) + 1)]
        self._device.copy_(self._inputs[self._turn], non_blocking=True)

    def receive(self, tokens: Tensor) -> Tensor:
        """A host copy that may be read once the device has passed this point."""
        return self._outputs[self._turn][: tokens.numel()].view(tokens.shape).copy_(tokens, non_blocking=True)
