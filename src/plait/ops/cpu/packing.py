"""Lays a matrix out as `c/packed.h` describes, a few rows at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from plait.config.formats import Format
from plait.config.memory import round_up
from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.memory import Regions, release_freed
from plait.ops.reference import REFERENCE
from plait.ops.types import Quantized

_FORMATS = {"fp8": 3, "fp4": 4, "int8": 5, "int4": 6}
_BLOCK = 32
_REGIONS = Regions()


class Struct(NamedTuple):
    """`Packed` in C."""

    data: int
    format: int
    outputs: int
    inputs: int
    gated: bool
    group: int
    groups: int
    blocks: int
    panels: int
    steps: int
    plane_bytes: int
    scales: int
    zeros: int
    factors: int
    order: int = 0


@dataclass(frozen=True)
class Packed:
    memory: Tensor
    struct: Struct
    dtype: torch.dtype  # of the numbers that it stands for
    input_bytes: int
    order: Tensor | None  # the struct has only its address


def quantize(kernels: Kernels, rows: Tensor, form: Format) -> Quantized:
    if not form.code.startswith("int"):
        return REFERENCE.quantize(rows, form)
    (count, inputs), bits = rows.shape, form.bits
    group = min(form.group or inputs, inputs)
    codes = torch.empty(count, math.ceil(inputs * bits / 8), dtype=torch.uint8)
    scales = torch.empty(count, math.ceil(inputs / group), dtype=torch.float16)
    kernels("quantize", count, structs.rows(rows), inputs, bits, group, structs.grid(codes), structs.rows(scales))
    zeros = codes.new_full(scales.shape, 1 << bits - 1) if form.zeros else None
    return Quantized(
        codes, scales, zeros, torch.ones(count, 1, dtype=torch.float32), form.code, group, inputs, rows.dtype
    )


def pack(
    kernels: Kernels,
    shape: tuple[int, ...],
    slices: Iterable[Tensor | Quantized],
    gated: bool,
    order: Tensor | None = None,
) -> Packed:
    rest = iter(slices)
    head, first = next(rest), 0
    memory, struct = _lay_out(head, shape, gated, kernels.constant("panel"))
    for part in chain([head], rest):
        rows, *others = (
            (part.codes, part.scales, part.zeros, part.factors)
            if isinstance(part, Quantized)
            else (part, None, None, None)
        )
        assert rows is not None
        rows, others = rows.contiguous(), [x if x is None else x.contiguous() for x in others]
        kernels("pack", len(rows), struct, first, rows, structs.stride(rows, 0), *others)
        first += len(rows)
    if first > len(head):  # there were several slices
        release_freed()
    if order is not None:
        order = order.to(torch.int32).contiguous()
        struct = struct._replace(order=order.data_ptr())
    return Packed(memory, struct, head.dtype, kernels.input_bytes(struct), order)


def _lay_out(like: Tensor | Quantized, shape: tuple[int, ...], gated: bool, panel: int) -> tuple[Tensor, Struct]:
    outputs, inputs = shape[-2] >> gated, shape[-1]
    if isinstance(like, Tensor):
        form, grouping, planes, steps = structs.TYPES[like.dtype], (0, 0, 0), 0, math.ceil(inputs * like.itemsize / 4)
    else:
        form, group, planes = _FORMATS[like.code], min(like.group, inputs), 1 + (like.zeros is not None)
        grouping = group, math.ceil(inputs / group), math.ceil(group / _BLOCK)
        if like.code.startswith("int"):
            steps = grouping[1] * grouping[2] * _BLOCK * like.bits // 32
        else:
            assert group == inputs or group * like.bits % 32 == 0, "a group must be whole steps"
            steps = math.ceil(inputs * like.bits / 32)
    panels = math.ceil(outputs / (panel >> gated))
    columns = math.prod(shape[:-2]) * panels * panel
    plane_bytes = round_up(columns * steps, 128) + 64  # so that the planes fall into different sets of the cache
    scale_bytes = 0 if isinstance(like, Tensor) else round_up(columns * grouping[1] * like.scales.itemsize, 64)
    memory = _REGIONS.take(4 * plane_bytes + planes * scale_bytes + 4 * columns * (planes > 0))
    scales = memory.data_ptr() + 4 * plane_bytes
    places = plane_bytes, scales, (scales + scale_bytes) * (planes == 2), (scales + planes * scale_bytes) * (planes > 0)
    return memory, Struct(memory.data_ptr(), form, outputs, inputs, gated, *grouping, panels, steps, *places)
