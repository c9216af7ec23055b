"""Paged attention: which kernels a step needs, and their arguments."""

import math

import torch
from torch import Tensor

from plait.ops.cuda import tiles
from plait.ops.cuda.card import card, ceil_div, power_of_two
from plait.ops.cuda.decode import decode, merge
from plait.ops.cuda.prefill import prefill
from plait.ops.cuda.rotate import rotate
from plait.ops.cuda.verify import verify
from plait.ops.types import Attend, Batch, PagedKV


def attention(q: Tensor, kv: tuple[Tensor, Tensor] | None, batch: Batch, cache: PagedKV, attend: Attend) -> Tensor:
    """One kernel, unless a token reads another's new keys. Then `rotate` first leaves the queries in the result."""
    shape, layout, gpu = batch.shape, batch.layout, card(q.device)
    (_, heads, dim), kv_heads, item_bytes = q.shape, cache.keys.shape[1], q.element_size()
    group, width = heads // kv_heads, max(power_of_two(dim), 16)
    out = q.new_empty(shape.tokens, heads * dim)
    fused, fp8 = not (shape.prompts or (shape.drafts and kv)), attend.scales is not None

    common = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "WIDTH": width, **gpu.launch}
    store = (cache.keys, cache.values, attend.scales, cache.table, cache.keys.stride(0), cache.table.stride(0))
    norms = [norm.weight if norm else None for norm in (attend.q_norm, attend.k_norm)]
    eps, places = attend.q_norm.eps if attend.q_norm else 0.0, (batch.places[0], batch.places[1], batch.slots)
    shared = (q.stride(0), q.stride(1), out, *store, *places, attend.rotary)
    inputs = (q, *(kv or (None, None)), *shared, *norms, eps)
    turning = {"PAIRS": attend.rotary.shape[1] // 2, "REACH": attend.reach}
    seeing = {"WINDOW": attend.window, "CAP": attend.cap and attend.cap / attend.scale}
    scale = attend.scale * math.log2(math.e)

    if not fused:
        rows = power_of_two(group)
        warps = power_of_two(min(max(rows * dim // 1024, 1), 4))
        # With many tokens a program takes several heads, and looks up its page and angles once for them all.
        rotate[(shape.tokens, min(kv_heads, ceil_div(32 * gpu.processors, shape.tokens)))](
            *inputs, V_NORM=attend.v_norm, ROWS=rows, num_warps=warps, **turning, **common
        )
    if shape.decodes:
        if shape.drafts:
            tile, programs = tiles.verify(gpu, shape.decodes, kv_heads, group, dim, item_bytes)
        elif shape.tokens == 1:
            tile, programs = tiles.lone_decode(gpu, kv_heads, group, dim, item_bytes, attend.window), 1
        else:
            tile, programs = tiles.decode(gpu, shape.decodes * kv_heads, group, dim, item_bytes, fp8), shape.decodes
        parts = totals = None
        if tile.splits > 1:
            parts = q.new_empty(shape.decodes, heads, tile.splits, dim, dtype=torch.float32)
            totals = parts.new_empty(parts.shape[:3])
        grid, options = (kv_heads, programs, tile.splits), {"FUSED": fused, **turning, **seeing, **common}
        options |= {"ROWS": tile.rows, "KEYS": tile.depth, "num_warps": tile.warps, "num_stages": tile.stages}
        if shape.drafts:
            verify[grid](
                q, *shared, norms[0], eps, parts, totals, layout.sizes, layout.offsets, batch.starts, batch.ancestors,
                shape.tokens, scale, attend.sinks, SEQUENCES=power_of_two(len(layout.rows)), **options,
            )  # fmt: skip
        else:
            decode[grid](*inputs, parts, totals, layout.sizes, scale, attend.sinks, V_NORM=attend.v_norm, **options)
        if tile.splits > 1:
            merging = tiles.merge(max(tile.splits, 16), dim)  # so that small batches share one kernel
            merge[(heads, shape.decodes, ceil_div(dim, merging.depth))](
                parts, totals, out, None if fused and not shape.drafts else layout.sizes, tile.splits,
                DIM=dim, TILE=merging.depth, SPLITS=merging.rows, num_warps=merging.warps, **gpu.launch,
            )  # fmt: skip
    if shape.prompts:
        tile = tiles.prefill(gpu, shape.tokens, dim, item_bytes, fp8)
        together = math.gcd(group, 4)
        prefill[(heads // together, ceil_div(shape.tokens * together, tile.rows) + tiles.SPARE_TILES)](
            out, *store, layout.sizes, layout.rows, layout.starts, layout.offsets, scale, attend.sinks,
            SEQUENCES=power_of_two(len(layout.rows)), ROWS=tile.rows, KEYS=tile.depth, HEADS=together,
            PART=width // tile.splits, num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
            **seeing, **common,
        )  # fmt: skip
    return out
