"""Products with quantized matrices: which kernels they need, and their arguments."""

from dataclasses import dataclass

import torch
from torch import Tensor

from plait.ops.cuda import tiles
from plait.ops.cuda.card import arrivals, card, ceil_div, power_of_two
from plait.ops.cuda.described import described_product
from plait.ops.cuda.expert_products import gating
from plait.ops.cuda.packed_row import packed_row
from plait.ops.cuda.packed_rows import packed_rows, ready
from plait.ops.cuda.packing import PADDING, Packed
from plait.ops.types import Activation, Clamp, Norm


@dataclass(frozen=True, eq=False)
class Pairs:
    """Of a token and an expert. Each has a row of the result."""

    ids: Tensor  # [tokens, slots]
    counts: Tensor | None  # if they are grouped by expert
    members: Tensor | None
    usual: int  # an expert's, on average


def packed_product(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    norm: Norm | None = None,
    gate: Activation | Clamp | None = None,
    residual: Tensor | None = None,
    pairs: Pairs | None = None,
) -> Tensor:
    """With `pairs`, `x` has a row for each of them or for each token."""
    gpu, (*_, lines, inputs), count = card(x.device), weight.shape, pairs.ids.numel() if pairs else len(x)
    out, ids = x.new_empty(count, lines // 2 if gate else lines), pairs.ids if pairs else None
    alone, usual = (pairs.counts is None, pairs.usual) if pairs else (count == 1, count)
    narrow = gpu.fp8 and usual >= tiles.NARROW_FROM and _takes_fp8(weight, x)
    gains, normed = None, (norm.weight, norm.eps) if norm else (None, 0.0)
    if narrow or weight.order is not None or (norm and not alone):
        x, gains = _readied(x, weight, normed, ids, narrow)
        normed = (None, 0.0)
    after = (weight.groups, weight.factors, bias, residual, out)
    options = {"OUTPUTS": out.shape[1], "SLOTS": count // len(x), **weight.form, **gating(gate), **gpu.launch}
    if alone:
        tile = tiles.packed_row(
            lines, weight.words.shape[1] // 8, weight.format.bits, gate is not None, pairs is not None
        )
        packed_row[(ceil_div(lines, tile.rows), count)](
            x, weight.words.view(torch.int32), *after, ids, *normed,
            TILE=tile.rows, CHUNKS=tile.depth, num_warps=tile.warps, **options,
        )  # fmt: skip
        return out

    plain = narrow and not pairs and weight.groups is None
    if plain and not isinstance(gate, Clamp) and (tiling := tiles.narrow(gpu, count, out.shape[1], gate is not None)):
        return described_product(
            x, weight.words.view(x.dtype), out, gate, gpu, tiling, (gains, weight.factors, bias, residual)
        )
    kind = "float32" if x.dtype == torch.float32 else "narrow" if narrow else str(weight.format.bits)
    lists: tuple[Tensor | None, Tensor | None, int]
    if pairs and pairs.counts is not None:
        tile, rows = tiles.packed_experts(gpu, usual, kind)
        blocks = min(count, (count + weight.shape[0] * (rows - 1)) // rows)
        lists = (pairs.counts, pairs.members, len(pairs.ids))
        options["EXPERTS"] = len(pairs.counts)
    else:
        tile, rows = tiles.packed_rows(gpu, min(power_of_two(count), 1024), lines, inputs, kind)
        blocks, lists, options["EXPERTS"] = ceil_div(count, rows), (None, None, count), None
    programs = blocks * ceil_div(lines, tile.rows)
    parts = out.new_empty(programs, tile.splits, tile.rows, rows, dtype=torch.float32) if tile.splits > 1 else None
    packed_rows[(programs, tile.splits)](
        x, x.stride(0), gains, weight.words.view(x.dtype) if narrow else weight.words, *after, parts,
        arrivals(x.device), *lists, ROWS=rows, TILE=tile.rows, DEPTH=tile.depth, SPLITS=tile.splits,
        STAGES=tile.stages, num_warps=tile.warps, maxnreg=tile.registers, **options,
    )  # fmt: skip
    return out


def _takes_fp8(weight: Packed, x: Tensor) -> bool:
    return weight.format.code == "fp8" and weight.format.group % PADDING == 0 and x.dtype != torch.float32


def _readied(
    x: Tensor, weight: Packed, norm: tuple[Tensor | None, float], ids: Tensor | None, narrow: bool
) -> tuple[Tensor, Tensor | None]:
    ids = None if weight.order is None else ids  # where each expert has its order, each pair needs a row
    count, block = len(x) if ids is None else ids.numel(), power_of_two(weight.padded)
    out = x.new_empty(count, weight.padded, dtype=torch.uint8) if narrow else x.new_empty(count, x.shape[1])
    gains = x.new_empty(count, dtype=torch.float32) if narrow else None
    ready[(count,)](
        x, x.stride(0), *norm, weight.order, ids, out, gains,
        INPUTS=x.shape[1], PADDED=weight.padded, PLANE=weight.plane, SLOTS=count // len(x), BLOCK=block,
        num_warps=min(max(block // 1024, 4), 16), **card(x.device).launch,
    )  # fmt: skip
    return out.view(torch.float8_e4m3fn) if narrow else out, gains
