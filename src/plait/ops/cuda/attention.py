"""Paged attention: which kernels a step needs, and their arguments."""

import math

import torch
from torch import Tensor

from plait.ops.cuda import tiles
from plait.ops.cuda.card import card, ceil_div, power_of_two
from plait.ops.cuda.decode import decode, merge
from plait.ops.cuda.prefill import prefill
from plait.ops.cuda.rotate import rotate
from plait.ops.types import Attend, Batch, PagedKV

_SPARE_TILES = 8  # programs beyond the full tiles; with more short prompts than this, some take two turns


def attention(qkv: Tensor, batch: Batch, cache: PagedKV, attend: Attend) -> Tensor:
    """A step of plain decodes is one kernel. Any other rotates first, leaving the queries where the result goes."""
    shape, layout, gpu = batch.shape, batch.layout, card(qkv.device)
    _, kv_heads, _, dim = cache.keys.shape
    group, item_bytes = attend.heads // kv_heads, qkv.element_size()
    out = qkv.new_empty(shape.tokens, attend.heads * dim)
    fused = not (shape.prompts or shape.drafts)

    common = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "WIDTH": max(power_of_two(dim), 16), **gpu.launch}
    store = (cache.keys, cache.values, cache.table, cache.keys.stride(0), cache.table.stride(0))
    tokens = (batch.places[0], batch.places[1], batch.slots)
    q_norm, k_norm = attend.q_norm, attend.k_norm
    norms = (q_norm.weight, k_norm.weight, q_norm.eps) if q_norm and k_norm else (None, None, 0.0)
    scale = attend.scale * math.log2(math.e)

    if not fused:
        rows = power_of_two(group)
        warps = min(max(rows * dim // 1024, 1), 4)
        # With many tokens a program takes several heads, and looks up its page and angles once for them all.
        rotate[(shape.tokens, min(kv_heads, ceil_div(32 * gpu.processors, shape.tokens)))](
            qkv, out, *store, *tokens, attend.rotary, *norms, ROWS=rows, num_warps=power_of_two(warps), **common
        )
    if shape.decodes:
        tile = tiles.decode(gpu, shape.decodes * kv_heads, group, dim, item_bytes)
        parts = totals = None
        if tile.splits > 1:
            parts = qkv.new_empty(shape.decodes, attend.heads, tile.splits, dim, dtype=torch.float32)
            totals = parts.new_empty(parts.shape[:3])
        decode[(kv_heads, shape.decodes, tile.splits)](
            qkv, out, parts, totals, *store, *tokens, attend.rotary, *norms,
            layout.sizes, batch.starts, batch.ancestors, scale,
            WINDOW=attend.window, FUSED=fused, TREE=shape.drafts, ROWS=tile.rows, KEYS=tile.depth,
            num_warps=tile.warps, num_stages=tile.stages, **common,
        )  # fmt: skip
        if tile.splits > 1:
            merge[(attend.heads, shape.decodes)](
                parts, totals, out, None if fused else layout.sizes, tile.splits,
                DIM=dim, WIDTH=power_of_two(dim), SPLITS=tiles.MOST_SPLITS, **gpu.launch,
            )  # fmt: skip
    if shape.prompts:
        tile = tiles.prefill(gpu, shape.tokens, dim, item_bytes)
        prefill[(attend.heads, ceil_div(shape.tokens, tile.rows) + _SPARE_TILES)](
            out, *store, layout.sizes, layout.rows, layout.starts, layout.offsets, scale,
            WINDOW=attend.window, CAUSAL=attend.causal, SEQUENCES=power_of_two(len(layout.rows)),
            ROWS=tile.rows, KEYS=tile.depth, num_warps=tile.warps, num_stages=tile.stages, **common,
        )  # fmt: skip
    return out
