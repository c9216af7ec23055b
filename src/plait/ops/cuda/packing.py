"""The layout of quantized matrices on a GPU, and the lookup of their rows.

A row is cut into runs of 32 words of 16 bits. A run holds two or four planes of 32 neighbouring inputs each, the first
in its words' lowest bits. So one shift and one mask give a block that the tensor cores can take as it lies.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from plait.config.formats import Code
from plait.config.memory import round_up
from plait.ops.cuda.card import FUSE, Block, Pointer, Scalar, ceil_div
from plait.ops.cuda.codes import bits_of, is_integer, number
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import paired, unpaired
from plait.ops.types import Quantized

PLANE = tl.constexpr(32)
PADDING = 128  # a row has a multiple of so many inputs
_GATHERED = 1024  # inputs in one program


@dataclass(frozen=True, eq=False)
class Packed:
    """The rows of all matrices of a stack follow one another."""

    shape: tuple[int, ...]
    words: Tensor  # int16
    scales: Tensor | None  # None if a row is one group; those of fp4 as bytes
    zeros: Tensor | None
    factors: Tensor
    order: Tensor | None
    code: Code
    group: int
    dtype: torch.dtype

    @property
    def padded(self) -> int:
        return round_up(self.shape[-1], PADDING)

    @property
    def form(self) -> dict[str, Any]:
        return {"CODE": self.code, "INPUTS": self.shape[-1], "PADDED": self.padded, "GROUP": self.group}


def pack(
    shape: tuple[int, ...], slices: Iterable[Tensor | Quantized], gated: bool, order: Tensor | None = None
) -> Tensor | Packed:
    rest = iter(slices)
    head, whole, done = next(rest), list[Any](), 0
    if isinstance(head, Tensor):
        matrix: Tensor = REFERENCE.pack(shape, chain([head], rest), gated)
        return matrix
    for part in chain([head], rest):
        assert isinstance(part, Quantized)
        laid = _laid_out(part)
        whole = whole or [x if x is None else x.new_empty(math.prod(shape[:-1]), x.shape[1]) for x in laid]
        for target, rows in zip(whole, laid, strict=True):
            if rows is not None:
                target[done : done + len(part)] = rows
        done += len(part)
    words, scales, zeros, factors = whole
    group = round_up(head.inputs, PADDING) if scales is None else head.group
    return Packed(tuple(shape), words, scales, zeros, factors, order, head.code, group, head.dtype)


def _laid_out(part: Quantized) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    codes = (part.codes if part.bits == 8 else unpaired(part.codes))[:, : part.inputs]
    runs = pad(codes, (0, -part.inputs % PADDING)).unflatten(1, (-1, 16 // part.bits, PLANE.value)).mT.flatten(1)
    words = (runs if part.bits == 8 else paired(runs)).contiguous().view(torch.int16)
    if part.scales.shape[1] == 1:
        return words, None, part.zeros, part.factors * part.scales.float()
    return words, part.scales.view(torch.uint8) if part.code == "fp4" else part.scales, part.zeros, part.factors


def gather(table: Tensor | Packed, indices: Tensor, scale: float = 1.0) -> Tensor:
    if isinstance(table, Tensor):
        return REFERENCE.gather(table, indices, scale)
    out = table.words.new_empty(len(indices), table.shape[1], dtype=table.dtype)
    _gather[(len(indices), ceil_div(table.shape[1], _GATHERED))](
        table.words, table.scales, table.zeros, table.factors, indices, indices.stride(0), float(scale), out,
        BLOCK=_GATHERED, **table.form, **FUSE,
    )  # fmt: skip
    return out


@triton.constexpr_function
def run_of(code: str) -> int:
    """The inputs in a run."""
    return int(16 * PLANE // bits_of(code))


@triton.jit
def load_group(
    scales: Pointer, zeros: Pointer, lines: Block, inputs: Block, CODE: constexpr, INPUTS: constexpr, GROUP: constexpr
) -> tuple[Block, Block]:
    """The zero points and scales of these inputs of these rows, in float32. The padding has the last group's."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    places = lines * GROUPS + tl.minimum(inputs // GROUP, GROUPS - 1)
    if zeros is None:
        zero = tl.full(places.shape, 1 << bits_of(CODE) - 1 if is_integer(CODE) else 0, tl.float32)
    else:
        zero = tl.load(zeros + places).to(tl.float32)
    if scales is None:
        scale = tl.full(places.shape, 1, tl.float32)
    elif CODE == "fp4":
        scale = number(tl.load(scales + places), 0, "fp8")
    else:
        scale = tl.load(scales + places).to(tl.float32)
    return zero, scale


@triton.jit
def _gather(
    words: Pointer, scales: Pointer, zeros: Pointer, factors: Pointer, indices: Pointer, step: constexpr, gain: Scalar,
    out: Pointer,
    CODE: constexpr, INPUTS: constexpr, PADDED: constexpr, GROUP: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    PLANES: tl.constexpr = 16 // bits_of(CODE)
    token, inputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line, inside = tl.load(indices + token * step).to(tl.int64), inputs < INPUTS
    own = tl.load(words + line * (PADDED // PLANES) + inputs // (PLANES * PLANE) * PLANE + inputs % PLANE, mask=inside)
    zero, scale = load_group(scales, zeros, line, inputs, CODE, INPUTS, GROUP)
    numbers = number(own >> inputs // PLANE % PLANES * bits_of(CODE), 0, CODE)
    tl.store(out + token * INPUTS + inputs, (numbers - zero) * scale * (tl.load(factors + line) * gain), mask=inside)
