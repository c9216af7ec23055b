"""Products with quantized matrices: which kernels they need, and their arguments."""

from dataclasses import dataclass

import torch
from torch import Tensor

from plait.config.formats import PADDING
from plait.ops.cuda import tiles
from plait.ops.cuda.card import arrivals, card, ceil_div, power_of_two
from plait.ops.cuda.described import described_product
from plait.ops.cuda.packed_row import packed_row
from plait.ops.cuda.packed_rows import packed_rows, ready
from plait.ops.cuda.packing import Packed
from plait.ops.cuda.products import gating
from plait.ops.cuda.rowwise import norming
from plait.ops.types import Activation, Clamp, Norm


@dataclass(frozen=True, eq=False)
class Pairs:
    """Of a token and an expert. Each has a row of the result."""

    ids: Tensor  # [tokens, slots]
    counts: Tensor | None  # if they are grouped by expert
    members: Tensor | None
    usual: int  # an expert's, on average

    def most_tiles(self, experts: int, rows: int) -> int:
        """Of so many rows each, however the pairs fall among the experts."""
        return min(self.ids.numel(), (self.ids.numel() + experts * (rows - 1)) // rows)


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
    gpu, lines, count = card(x.device), weight.shape[-2], pairs.ids.numel() if pairs else len(x)
    out, ids = x.new_empty(count, lines // 2 if gate else lines), pairs.ids if pairs else None
    alone = pairs.counts is None if pairs else count == 1
    narrow = (pairs.usual if pairs else count) > tiles.FEW_ROWS and takes_fp8(weight, x)
    gains = None
    if narrow or weight.order is not None or (norm and not alone):
        (x, gains), norm = readied(x, weight, norm, ids, narrow), None
    words, after = weight.words.view(x.dtype) if narrow else weight.words, (weight.factors, bias, residual)
    options = {"OUTPUTS": out.shape[1], "SLOTS": count // len(x), **weight.form, **gating(gate), **gpu.launch}
    if alone:
        tile = tiles.packed_row(lines, words.shape[1] // 8, weight.format.bits, pairs is not None)
        packed_row[(ceil_div(lines, tile.rows), count)](
            x, words.view(torch.int32), weight.groups, *after, out, ids, *norming(norm),
            TILE=tile.rows, CHUNKS=tile.depth, num_warps=tile.warps, **options,
        )  # fmt: skip
        return out

    tiling = narrow and weight.groups is None and not pairs and tiles.narrow(gpu, count, out.shape[1], bool(gate))
    if tiling and not isinstance(gate, Clamp):
        return described_product(x, words, out, gate, gpu, tiling, (gains, *after))
    kind: tiles.Packing = "float32" if x.dtype == torch.float32 else "narrow" if narrow else weight.format.bits
    if pairs and pairs.counts is not None:
        tile, rows = tiles.packed_experts(gpu, pairs.usual, kind)
        blocks, experts = pairs.most_tiles(weight.shape[0], rows), len(pairs.counts)
    else:
        tile, rows = tiles.packed_rows(gpu, min(power_of_two(count), 1 << 14), lines, weight.padded, kind)
        blocks, experts = ceil_div(count, rows), None
    programs, lists = blocks * ceil_div(lines, tile.rows), (pairs.counts, pairs.members) if pairs else (None, None)
    parts = out.new_empty(programs, tile.splits, tile.rows, rows, dtype=torch.float32) if tile.splits > 1 else None
    packed_rows[(programs, tile.splits)](
        x, x.stride(0), gains, words, weight.groups, *after, out, parts, arrivals(x.device), *lists,
        len(pairs.ids) if pairs else count, EXPERTS=experts, ROWS=rows, TILE=tile.rows, DEPTH=tile.depth,
        SPLITS=tile.splits, STAGES=tile.stages, num_warps=tile.warps, **options,
    )  # fmt: skip
    return out


def takes_fp8(weight: Packed, x: Tensor) -> bool:
    """Whether many such inputs would be rounded to FP8 too."""
    form = weight.format
    return form.code == "fp8" and form.group % PADDING == 0 and x.dtype != torch.float32 and card(x.device).fp8


def readied(
    x: Tensor, weight: Packed, norm: Norm | None, ids: Tensor | None = None, narrow: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Normed and in the weights' order; and if `narrow`, in FP8, with a factor for each row."""
    ids = None if weight.order is None else ids  # where each expert has its order, each pair needs a row
    count, block = len(x) if ids is None else ids.numel(), power_of_two(weight.padded)
    out = x.new_empty(count, weight.padded, dtype=torch.uint8) if narrow else x.new_empty(count, x.shape[1])
    gains = x.new_empty(count, dtype=torch.float32) if narrow else None
    ready[(count,)](
        x, x.stride(0), *norming(norm), weight.order, ids, out, gains,
        INPUTS=x.shape[1], PADDED=weight.padded, PLANE=weight.plane, SLOTS=count // len(x), BLOCK=block,
        num_warps=min(max(block // 1024, 4), 16), **card(x.device).launch,
    )  # fmt: skip
    return out.view(torch.float8_e4m3fn) if narrow else out, gains
