"""Latent attention: storing a step's latents, and which form of attention its tokens take."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda import latent_absorbed, latent_expanded, tiles
from plait.ops.cuda.card import Block, Pointer, Scalar, card, ceil_div, let_next_start, power_of_two, wait_for_previous
from plait.ops.cuda.rotate import PAGE, narrowed
from plait.ops.types import Batch, Latent, PagedKV
from plait.protocol.limits import EXPANDED_KEYS


def latent(q: Tensor, kv: Tensor, batch: Batch, cache: PagedKV, layer: Latent) -> Tensor:
    """Prompts are expanded, unless they are too short to repay the making of their sequences' keys."""
    (tokens, heads, _), shape, step = q.shape, layer.shape, batch.shape
    turned = q.new_empty(tokens, heads, shape.rotary_dim)
    expands = step.prompts and min(step.readers, tokens) >= tiles.EXPANDED_FROM
    out = (q.new_zeros if expands else q.new_empty)(tokens, heads, shape.value_dim)
    _store[(tokens,)](
        q, q.stride(0), kv, kv.stride(0), turned, *_paging(cache, layer), batch.places[0], batch.places[1],
        batch.slots, layer.attend.rotary, layer.norm.weight, layer.norm.eps,
        HEADS=heads, ROWS=power_of_two(heads), PLAIN=shape.plain_dim, ADJACENT=layer.adjacent, **_widths(layer),
        **card(q.device).launch,
    )  # fmt: skip
    if count := step.decodes if expands else tokens:
        to_keys, to_values = layer.up.split_with_sizes([shape.plain_dim, shape.value_dim], dim=1)
        absorbed = _per_head(q[:count], to_keys.mT, q.new_empty(count, heads, shape.rank))
        _per_head(attend_absorbed(absorbed, turned, batch, cache, layer, not expands), to_values, out[:count])
    if expands:
        _attend_expanded(q, turned, batch, cache, layer, out)
    return out.flatten(1)


def attend_absorbed(q: Tensor, turned: Tensor, batch: Batch, cache: PagedKV, layer: Latent, prompts: bool) -> Tensor:
    (tokens, heads, rank), gpu = q.shape, card(q.device)
    tile, out = tiles.absorbed(gpu, tokens, heads, q.element_size()), torch.empty_like(q)
    totals = q.new_empty(tokens, heads, tile.splits, dtype=torch.float32)
    parts = q.new_empty(*totals.shape, rank) if tile.splits > 1 else out
    latent_absorbed.attend[(ceil_div(heads, tile.rows), tokens, tile.splits)](
        q, turned, parts, totals, *_paging(cache, layer), batch.places[0], batch.slots, batch.starts, batch.ancestors,
        batch.layout.sizes, _scale(layer), HEADS=heads, PROMPTS=prompts, DRAFTS=batch.shape.drafts, ROWS=tile.rows,
        KEYS=tile.depth, num_warps=tile.warps, num_stages=tile.stages, **_widths(layer), **gpu.launch,
    )  # fmt: skip
    if tile.splits > 1:
        merging = tiles.merge(tile.splits, rank)
        latent_absorbed.merge[(tokens * heads, ceil_div(rank, merging.depth))](
            parts, totals, out, tile.splits, RANK=rank, TILE=merging.depth, SPLITS=merging.rows,
            num_warps=merging.warps, **gpu.launch,
        )  # fmt: skip
    return out


def _per_head(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """`weight` is [heads, outputs, inputs], and the inputs are the first of each head of `x`."""
    heads, outputs, inputs = weight.shape
    tile, rows = tiles.per_head(len(x), inputs, x.element_size())
    latent_absorbed.per_head[(ceil_div(outputs, tile.rows), heads, ceil_div(len(x), rows))](
        x, weight, out, len(x), *x.stride()[:2], *weight.stride(), OUTPUTS=outputs, INPUTS=inputs, ROWS=rows,
        TILE=tile.rows, DEPTH=tile.depth, num_warps=tile.warps, **card(x.device).launch,
    )  # fmt: skip
    return out


def _attend_expanded(q: Tensor, turned: Tensor, batch: Batch, cache: PagedKV, layer: Latent, out: Tensor) -> None:
    (tokens, heads, _), shape, layout, gpu = q.shape, layer.shape, batch.layout, card(q.device)
    span, dim, outputs = min(batch.shape.keys, EXPANDED_KEYS), cache.keys.shape[3], layer.up.shape[1]
    dense, made = q.new_empty(span, dim), q.new_empty(heads, span, outputs)
    totals, (making, tile) = q.new_empty(tokens, heads, dtype=torch.float32), tiles.expanded(gpu, q.element_size())
    common = {"SEQUENCES": power_of_two(len(layout.rows)), **gpu.launch}
    for low in range(0, batch.shape.keys, span):
        keys = (layout.starts, layout.offsets, low, span)
        latent_expanded.collect[(min(ceil_div(span, PAGE.value), 4 * gpu.processors),)](
            dense, *_paging(cache, layer), layout.sizes, layout.rows, *keys, DIM=dim, WIDTH=power_of_two(dim),
            num_warps=8, **common,
        )  # fmt: skip
        latent_expanded.expand[(heads, max(gpu.processors // heads, 1))](
            dense, layer.up, made, layout.sizes, *keys, RANK=shape.rank, DIM=dim, OUTPUTS=outputs,
            WIDTH=_padded(outputs), ROWS=making.rows, DEPTH=making.depth, num_warps=making.warps,
            num_stages=making.stages, **common,
        )  # fmt: skip
        latent_expanded.attend[(ceil_div(tokens, tile.rows) + tiles.SPARE_TILES, heads)](
            q, q.stride(0), turned, dense, made, out, totals, layout.sizes, *keys, _scale(layer),
            HEADS=heads, RANK=shape.rank, PLAIN=shape.plain_dim, PLAIN_WIDTH=_padded(shape.plain_dim),
            ROTARY=shape.rotary_dim, ROTARY_WIDTH=_padded(shape.rotary_dim), VALUE=shape.value_dim,
            VALUE_WIDTH=_padded(shape.value_dim), ROWS=tile.rows, KEYS=tile.depth, num_warps=tile.warps,
            num_stages=tile.stages, **common,
        )  # fmt: skip


def _paging(cache: PagedKV, layer: Latent) -> tuple[Tensor, Tensor | None, Tensor, int, int]:
    return cache.keys, layer.attend.scales, cache.table, cache.keys.stride(0), cache.table.stride(0)


def _widths(layer: Latent) -> dict[str, int]:
    rank, rotary = layer.shape.rank, layer.shape.rotary_dim
    return {"RANK": rank, "WIDTH": _padded(rank), "ROTARY": rotary, "ROTARY_WIDTH": _padded(rotary)}


def _padded(width: int) -> int:
    return max(power_of_two(width), 32)  # so that even a half is deep enough for `tl.dot`


def _scale(layer: Latent) -> float:
    return layer.attend.scale * math.log2(math.e)


@triton.jit
def _store(
    q: Pointer, q_stride: constexpr, kv: Pointer, kv_stride: constexpr, turned: Pointer, latents: Pointer,
    scales: Pointer, table: Pointer, page_stride: constexpr, table_stride: Scalar, rows: Pointer, positions: Pointer,
    slots: Pointer, rotary: Pointer, norm: Pointer, eps: Scalar,
    HEADS: constexpr, ROWS: constexpr, PLAIN: constexpr, ADJACENT: constexpr, RANK: constexpr, WIDTH: constexpr,
    ROTARY: constexpr, ROTARY_WIDTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Norms a token's latent and rotates its key, into the cache; and rotates that part of its queries."""
    let_next_start(PDL)
    token, dims, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, ROTARY_WIDTH // 2)[None, :]
    slot, heads = tl.load(slots + token), tl.arange(0, ROWS)[:, None]
    page = tl.load(table + tl.load(rows + token) * table_stride + slot // PAGE)
    target = latents + page.to(tl.int64) * page_stride + slot % PAGE * (RANK + ROTARY)
    angles, turns = rotary + tl.load(positions + token).to(tl.int64) * ROTARY + pairs, pairs < ROTARY // 2
    cos, sin = tl.load(angles, mask=turns, other=0), tl.load(angles + ROTARY // 2, mask=turns, other=0)
    weights = tl.load(norm + dims, mask=dims < RANK, other=0).to(tl.float32)
    scale = None if scales is None else tl.load(scales)
    kv += token * kv_stride
    q += token * q_stride + heads * (PLAIN + ROTARY) + PLAIN
    wait_for_previous(PDL)
    values = tl.load(kv + dims, mask=dims < RANK, other=0).to(tl.float32)
    key = _load_pairs(kv + RANK, True, 1, ADJACENT, ROTARY, ROTARY_WIDTH)
    queries = _load_pairs(q, heads < HEADS, ROWS, ADJACENT, ROTARY, ROTARY_WIDTH)
    values = values * tl.rsqrt(tl.sum(values * values) / RANK + eps) * weights
    tl.store(target + dims, narrowed(values, scale), mask=dims < RANK)
    _store_turned(target + RANK + pairs, *key, cos, sin, scale, turns, ROTARY)
    _store_turned(
        turned + (token * HEADS + heads) * ROTARY + pairs, *queries, cos, sin, None, turns & (heads < HEADS), ROTARY
    )


@triton.jit
def _load_pairs(
    origins: Block, live: Block, ROWS: constexpr, ADJACENT: constexpr, DIM: constexpr, WIDTH: constexpr
) -> tuple[Block, Block]:
    """Not by dividing indices: where DIM is no power of two, Triton 3.6's assembler gets those 16-bit sums wrong."""
    if ADJACENT:
        dims = tl.arange(0, WIDTH)[None, :]
        first, second = tl.load(origins + dims, mask=(dims < DIM) & live, other=0).reshape(ROWS, WIDTH // 2, 2).split()
    else:
        pairs = tl.arange(0, WIDTH // 2)[None, :]
        inside = (pairs < DIM // 2) & live
        first, second = tl.load(origins + pairs, inside, 0), tl.load(origins + DIM // 2 + pairs, inside, 0)
    return first, second


@triton.jit
def _store_turned(
    targets: Block, first: Block, second: Block, cos: Block, sin: Block, scale: Scalar, mask: Block, DIM: constexpr
) -> None:
    tl.store(targets, narrowed(first * cos - second * sin, scale), mask=mask)
    tl.store(targets + DIM // 2, narrowed(second * cos + first * sin, scale), mask=mask)
