"""The device's tables of tokens, sampling settings and pages. They share one buffer, so one write updates all."""

import struct
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from plait.config.memory import pages_for, round_up
from plait.ops.types import Table
from plait.protocol.limits import MAX_DRAFTS, SLACK, Limits
from plait.protocol.step import Join, StepPlan
from plait.state.arena import reserve
from plait.state.transfer import upload

_SETTINGS = struct.Struct("=iiiiiQi6f")  # the one-number fields of Table, in order
_INTEGERS = 8
_NODES = MAX_DRAFTS + 2
_FEW = 256  # cells; decodes seldom change more in a step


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
        self._page_cells = [(pages.storage_offset(), pages.shape[1]) for pages in self.pages]
        # A few cells' places and values go through fixed buffers. The host's are doubled, as in `Staging`.
        hosts = [torch.zeros(3 * _FEW, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2)]
        self._hosts = cycle([(host, [part.numpy() for part in _places_and_values(host)]) for host in hosts])
        self._few = torch.zeros(3 * _FEW, dtype=torch.int32, device=device)
        self._few_parts = _places_and_values(self._few)

    def update(self, plan: StepPlan) -> None:
        """Writes the rows that join and the pages that changed."""
        cells: list[int] = []
        values: list[int] = []
        for write in plan.pages:
            origin, width = self._page_cells[write.group]
            first = origin + write.row * width + write.start
            cells += range(first, first + len(write.pages))
            values += write.pages
        if plan.joins or len(cells) > _FEW:
            self._write_many(cells, values, plan.joins)
        elif cells:
            host, (places, numbers) = next(self._hosts)
            places[:], numbers[:] = cells[0], values[0]  # what is left over repeats the first
            places[: len(cells)], numbers[: len(cells)] = cells, values
            self._few.copy_(host, non_blocking=True)
            self._cells.index_copy_(0, *self._few_parts)

    def _write_many(self, cells: list[int], values: list[int], joins: list[Join]) -> None:
        places, numbers, tokens = [np.array(cells, np.int64)], [_packed(values)], self.table.tokens
        for join in joins:
            first = tokens.storage_offset() + join.row * tokens.shape[1]
            places += [np.arange(first, first + len(join.tokens)), self._setting_cells + join.row]
            numbers += [_packed(join.tokens), _settings(join)]
        both = np.concatenate([np.concatenate(places).view(np.int32), np.frombuffer(b"".join(numbers), np.int32)])
        self._cells.index_copy_(0, *_places_and_values(upload(both, self._cells.device)))


def _places_and_values(both: Tensor) -> tuple[Tensor, Tensor]:
    middle = len(both) // 3 * 2
    return both[:middle].view(torch.int64), both[middle:]


def _packed(numbers: list[int]) -> bytes:
    """Several times as fast as NumPy."""
    return struct.pack(f"{len(numbers)}i", *numbers)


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
