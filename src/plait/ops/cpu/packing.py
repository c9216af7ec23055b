"""Lays a matrix out as `c/packed.h` describes, a few rows at a time."""

import math
import mmap
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from plait.config.memory import round_up
from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.types import Quantized

_INTEGER_FORMATS = {8: 3, 4: 4}
_BLOCK = 32
_HUGE_PAGE, _REGION_BYTES = 2 << 20, 64 << 20


class Geometry(NamedTuple):
    """The C struct `Packed`, after its address."""

    format: int
    outputs: int
    inputs: int
    gated: bool
    group: int = 0
    groups: int = 0
    blocks: int = 0
    zeros: bool = False
    panels: int = 0
    panel_bytes: int = 0


@dataclass(frozen=True)
class Packed:
    data: Tensor  # bytes
    geometry: Geometry
    dtype: torch.dtype  # of the numbers that it stands for
    struct: tuple[int, ...]
    input_bytes: int


def quantize(kernels: Kernels, rows: Tensor, bits: int, group: int) -> Quantized:
    count, inputs = rows.shape
    codes = torch.empty(count, math.ceil(inputs * bits / 8), dtype=torch.uint8)
    scales = torch.empty(count, math.ceil(inputs / group), dtype=torch.float16)
    kernels("quantize", count, structs.rows(rows), inputs, bits, group, structs.grid(codes), structs.rows(scales))
    return Quantized(codes, scales, None, bits, group, inputs, rows.dtype)


def pack(kernels: Kernels, shape: tuple[int, ...], slices: Iterable[Tensor | Quantized], gated: bool) -> Packed:
    rest = iter(slices)
    head, first = next(rest), 0
    geometry = _geometry(head, shape[-2] >> gated, shape[-1], gated, kernels.constant("panel"))
    data = _REGIONS.take(math.prod(shape[:-2]) * geometry.panels * geometry.panel_bytes)
    struct = (data.data_ptr(), *geometry)
    for part in chain([head], rest):
        rows, *others = (part.codes, part.scales, part.zeros) if isinstance(part, Quantized) else (part, None, None)
        assert rows is not None
        rows, others = rows.contiguous(), [x if x is None else x.contiguous() for x in others]
        kernels("pack", len(rows), struct, first, rows, structs.stride(rows, 0), *others)
        first += len(rows)
    return Packed(data, geometry, head.dtype, struct, kernels.input_bytes(struct))


def _geometry(rows: Tensor | Quantized, outputs: int, inputs: int, gated: bool, panel: int) -> Geometry:
    panels = math.ceil(outputs / (panel >> gated))
    if isinstance(rows, Tensor):
        column = round_up(inputs * rows.element_size(), 4)
        return Geometry(structs.TYPES[rows.dtype], outputs, inputs, gated, panels=panels, panel_bytes=panel * column)
    group, zeros = min(rows.group, inputs), rows.zeros is not None
    groups, blocks = math.ceil(inputs / group), math.ceil(group / _BLOCK)
    column = groups * (2 + 2 * zeros + blocks * _BLOCK * rows.bits // 8)
    sizes = group, groups, blocks, zeros, panels, panel * column
    return Geometry(_INTEGER_FORMATS[rows.bits], outputs, inputs, gated, *sizes)


class _Regions(threading.local):
    """Zeroed memory in huge pages, which small matrices can only have by sharing them."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._left):
            memory = mmap.mmap(-1, max(size, _REGION_BYTES) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
            with suppress(OSError, AttributeError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            region = torch.frombuffer(memory, dtype=torch.uint8)
            self._left = region[-region.data_ptr() % _HUGE_PAGE :]
        taken, self._left = self._left[:size], self._left[round_up(size, 64) :]
        return taken


_REGIONS = _Regions()
