"""The layout of quantized matrices on a GPU, and the lookup of their rows.

A row is cut into runs of 32 or 64 words of 16 bits. A run holds two or four planes of as many neighbouring inputs each,
the first in its words' lowest bits. So one shift and one mask give a block that the tensor cores can take as it lies.

A group's scale, and above it any zero point, lie in words of 32 bits, since Triton fetches nothing smaller ahead.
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

from plait.config.formats import PADDING, Format
from plait.config.memory import round_up
from plait.ops.cuda.card import FUSE, Block, Pointer, Scalar, ceil_div, power_of_two
from plait.ops.cuda.codes import bits_of, is_integer, number
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import paired, unpaired
from plait.ops.types import Quantized

_GATHERED = 4096  # inputs in one program


@dataclass(frozen=True, eq=False)
class Packed:
    """The rows of all matrices of a stack follow one another."""

    shape: tuple[int, ...]
    words: Tensor  # int16
    groups: Tensor | None  # int32; None if the factor is all that a row has
    factors: Tensor
    order: Tensor | None
    format: Format
    dtype: torch.dtype

    @property
    def padded(self) -> int:
        return round_up(self.shape[-1], PADDING)

    @property
    def plane(self) -> int:
        return _plane(self.format, self.padded)

    @property
    def form(self) -> dict[str, Any]:
        own, sizes = self.format, {"INPUTS": self.shape[-1], "PADDED": self.padded, "PLANE": self.plane}
        return {"CODE": own.code, "GROUP": own.group, "SHARING": own.groups_per_word, "ZEROS": own.zeros, **sizes}


def _plane(form: Format, padded: int) -> int:
    """Whole cache lines are fetched faster than halves, but a plane must have one scale to be read whole."""
    return 64 if form.group % 64 == 0 and padded % (1024 // form.bits) == 0 else 32


def pack(
    shape: tuple[int, ...], slices: Iterable[Tensor | Quantized], gated: bool, order: Tensor | None = None
) -> Tensor | Packed:
    rest = iter(slices)
    head, whole, done = next(rest), list[Any](), 0
    if isinstance(head, Tensor):
        matrix: Tensor = REFERENCE.pack(shape, chain([head], rest), gated)
        return matrix
    group = round_up(head.inputs, PADDING) if head.scales.shape[1] == 1 else head.group
    form = Format(head.code, group, head.zeros is not None)
    for part in chain([head], rest):
        assert isinstance(part, Quantized)
        laid = _laid_out(part, form)
        whole = whole or [x if x is None else x.new_empty(math.prod(shape[:-1]), x.shape[1]) for x in laid]
        for target, rows in zip(whole, laid, strict=True):
            if rows is not None:
                target[done : done + len(part)] = rows
        done += len(part)
    words, groups, factors = whole
    return Packed(tuple(shape), words, groups, factors, order, form, head.dtype)


def _laid_out(part: Quantized, form: Format) -> tuple[Tensor, Tensor | None, Tensor]:
    codes = (part.codes if part.bits == 8 else unpaired(part.codes))[:, : part.inputs]
    codes = pad(codes, (0, -part.inputs % PADDING))
    runs = codes.unflatten(1, (-1, 16 // part.bits, _plane(form, codes.shape[1]))).mT.flatten(1)
    words = (runs if part.bits == 8 else paired(runs)).contiguous().view(torch.int16)
    if part.scales.shape[1] == 1 and part.zeros is None:
        return words, None, part.factors * part.scales.float()
    entries = part.scales.flatten().contiguous().view(torch.uint8).view(*part.scales.shape, -1)
    entries = entries if part.zeros is None else torch.cat([entries, part.zeros[..., None]], dim=2)
    sharing = form.groups_per_word
    entries = pad(entries, (0, 4 // sharing - entries.shape[2], 0, -entries.shape[1] % sharing))
    return words, entries.flatten(1).contiguous().view(torch.int32), part.factors


def gather(table: Tensor | Packed, indices: Tensor | None, scale: float = 1.0) -> Tensor:
    """Without indices, all rows. Their columns stay in the matrix's order."""
    if isinstance(table, Tensor):
        return table if indices is None else REFERENCE.gather(table, indices, scale)
    count, step = (table.shape[0], 0) if indices is None else (len(indices), indices.stride(0))
    out = table.words.new_empty(count, table.shape[1], dtype=table.dtype)
    block = min(power_of_two(table.padded), _GATHERED)
    _gather[(count, ceil_div(table.shape[1], block))](
        table.words, table.groups, table.factors, indices, step, float(scale), out, BLOCK=block, **table.form, **FUSE
    )
    return out


@triton.jit
def load_group(
    groups: Pointer, lines: Block, begin: Block, offset: Block,
    CODE: constexpr, INPUTS: constexpr, GROUP: constexpr, SHARING: constexpr, ZEROS: constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """In float32, the zero points and scales of the inputs `offset` past `begin`, which is a multiple of 128.

    Triton widens weights where the tensor cores want them only if they come from loads and constants alone. So `begin`
    must not decide the place in a word.
    """
    SPAN: tl.constexpr = GROUP * SHARING
    WORDS: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    STEP: tl.constexpr = 128 if SPAN & -SPAN > 128 else SPAN & -SPAN  # so that loads of one word look alike
    first = begin + offset // STEP * STEP
    places = lines * WORDS + tl.minimum(first // SPAN, WORDS - 1)
    zero = tl.full(places.shape, 1 << bits_of(CODE) - 1 if is_integer(CODE) else 0, tl.float32)
    scale = tl.full(places.shape, 1, tl.float32)
    if groups is not None:
        entry = tl.load(groups + places)
        if SHARING > 1:
            entry >>= offset // GROUP % SHARING * (32 // SHARING)
        if CODE == "fp4":
            scale = number(entry, 0, "fp8")
        else:
            scale = entry.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        if ZEROS:
            zero = number(entry, 16, "int8")
    return zero, scale


@triton.jit
def _gather(
    words: Pointer, groups: Pointer, factors: Pointer, indices: Pointer, step: constexpr, gain: Scalar, out: Pointer,
    CODE: constexpr, INPUTS: constexpr, PADDED: constexpr, GROUP: constexpr, SHARING: constexpr, ZEROS: constexpr,
    PLANE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    PLANES: tl.constexpr = 16 // bits_of(CODE)
    token = tl.program_id(0).to(tl.int64)
    line = token if indices is None else tl.load(indices + token * step).to(tl.int64)
    firsts, index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK // 8)[:, None] * 8, tl.arange(0, 8)[None, :]
    places = (line * (PADDED // PLANES // 8) + firsts // (PLANES * PLANE) * (PLANE // 8) + firsts % PLANE // 8) * 8
    own = tl.load(words + places + index, mask=firsts < PADDED).to(tl.int32) >> firsts // PLANE % PLANES * bits_of(CODE)
    zero, scale = load_group(groups, line, 0, firsts, CODE, INPUTS, GROUP, SHARING, ZEROS)
    numbers = (number(own, 0, CODE) - zero) * (scale * (tl.load(factors + line) * gain))
    tl.store(out + token * INPUTS + firsts + index, numbers, mask=firsts + index < INPUTS)
