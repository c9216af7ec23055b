"""The device's tables of tokens, sampling settings and pages. They share one buffer, so one write updates all."""

import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from plait.config.memory import pages_for, round_up
from plait.ops.types import Table
from plait.protocol.limits import MAX_DRAFTS, SLACK, Limits
from plait.protocol.step import Join, StepPlan
from plait.state.arena import reserve
from plait.state.transfer import upload

_SETTINGS = struct.Struct("=iiiiiQi6f")  # the one-number fields of Table, in order
_INTEGERS = 8
_NODES = MAX_DRAFTS + 2


class TokenTable:
    def __init__(self, limits: Limits, groups: int, device: torch.device) -> None:
        # Whole multiples of 16 keep every view aligned, so that no kernel is compiled again for another size.
        rows = round_up(limits.rows + 1, 16)
        capacity = round_up(limits.request_tokens + SLACK, 16)
        shapes = [(_SETTINGS.size // 4, rows), (rows, _NODES), (rows, capacity)]
        shapes += [(rows, round_up(pages_for(capacity), 16))] * groups
        sizes = [height * width for height, width in shapes]
        self._cells = reserve(4 * sum(sizes), device).view(torch.int32)
        parts = [part.view(shape) for part, shape in zip(self._cells.split(sizes), shapes, strict=True)]
        settings, parents, tokens, *self.pages = parts
        for part in (settings, tokens[0], *(pages[0] for pages in self.pages)):
            part.zero_()
        parents.copy_(torch.arange(-1, _NODES - 1).clamp(min=0))  # a chain
        self.table = Table(tokens, parents, *settings[:_INTEGERS], *settings[_INTEGERS:].view(torch.float32))
        self._setting_cells = np.arange(len(settings)) * rows

    def update(self, plan: StepPlan) -> None:
        """Writes the rows that join and the pages that changed."""
        if not (plan.joins or plan.pages):
            return
        runs = [(self.table.tokens, join.row, 0, join.tokens) for join in plan.joins]
        runs += [(self.pages[write.group], write.row, write.start, write.pages) for write in plan.pages]
        cells: list[NDArray[Any]] = []
        values: list[NDArray[Any]] = []
        for target, row, start, numbers in runs:
            first = target.storage_offset() + row * target.shape[1] + start
            cells.append(np.arange(first, first + len(numbers)))
            values.append(np.array(numbers, np.int64))
        for join in plan.joins:
            cells.append(self._setting_cells + join.row)
            values.append(np.frombuffer(_settings(join), np.int32))
        both = upload(np.concatenate(cells + values).reshape(2, -1), self._cells.device)
        self._cells.index_copy_(0, both[0], both[1].int())


def _settings(join: Join) -> bytes:
    request, params = join.request, join.request.params
    return _SETTINGS.pack(
        len(join.tokens),
        len(join.tokens),
        MAX_DRAFTS,
        len(request.prompt),
        2**31 - 1 if request.second_text is None else request.second_text,
        request.seed,
        min(max(params.top_k, 0), 2**31 - 1),
        0.0 if params.greedy else params.temperature,
        params.top_p,
        params.min_p,
        params.frequency_penalty,
        params.presence_penalty,
        max(params.repetition_penalty, 1e-30),  # must not round to zero
    )
