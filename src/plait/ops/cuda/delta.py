"""The gated delta rule: which kernels a step needs, and the one that serves decodes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda import tiles
from plait.ops.cuda.card import Pointer, Scalar, card, ceil_div, let_next_start, power_of_two, wait_for_previous
from plait.ops.cuda.delta_chunks import carry_chunks, gates, solve_chunks, unit
from plait.ops.cuda.delta_drafts import delta_rows
from plait.ops.types import Batch, Delta, States

_SEQUENCES_AT_ONCE = 16


def delta(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, batch: Batch, states: States, rule: Delta) -> Tensor:
    """The result replaces `v`. q and k must be views of one tensor, and so must a and b."""
    shape, layout, gpu = batch.shape, batch.layout, card(v.device)
    _, heads, value_dim, key_dim = states.buffer.shape
    width = max(power_of_two(key_dim), 16)
    common = {"HEADS": heads, "KEY_DIM": key_dim, "WIDTH": width, **gpu.launch}
    inputs = (q, k, q.stride(0), a, b, a.stride(0), rule.log_rate, rule.bias, heads * key_dim // q.shape[1])
    store = (v, v.stride(0), states.buffer, states.buffer.stride(0), states.table, states.table.stride(0))
    if shape.decodes and shape.drafts:
        sequences = min(ceil_div(shape.decodes, 4), len(layout.rows))  # a guess; programs take more if need be
        tile, log = tiles.delta_rows(gpu, sequences * heads), states.log if shape.tentative else None
        delta_rows[(ceil_div(value_dim, tile.rows), heads, sequences)](
            *inputs, *store, log, *((0, 0) if log is None else (log.stride(0), log.stride(2))),
            layout.sizes, layout.rows, layout.offsets, batch.slots, batch.starts, batch.ancestors,
            VALUE_DIM=value_dim, ROWS=tile.rows, num_warps=tile.warps, **common,
        )  # fmt: skip
    elif shape.decodes:
        tile = tiles.delta_step(gpu, shape.decodes * heads)
        _delta_step[(ceil_div(value_dim, tile.rows), heads, shape.decodes)](
            *inputs, *store, layout.sizes, batch.places[0],
            VALUE_DIM=value_dim, ROWS=tile.rows, num_warps=tile.warps, **common,
        )  # fmt: skip
    if shape.prompts:
        tile = tiles.delta_chunks(v.element_size())
        # In bfloat16 a run of equal tokens would repeat one rounding error, until it came to several percent.
        kind = torch.float32 if v.dtype == torch.float32 else torch.float16
        vectors, matrices = (v.new_empty(2, heads, shape.tokens, size, dtype=kind) for size in (width, tile.depth))
        solved = (*vectors, *matrices, v.new_empty(heads, shape.tokens, dtype=torch.float32), shape.tokens)
        solve_chunks[(heads, ceil_div(shape.tokens, tile.depth) + tiles.SPARE_TILES)](
            *inputs, *solved, layout.sizes, layout.offsets,
            SEQUENCES=power_of_two(len(layout.rows)), CHUNK=tile.depth, LEVELS=tile.depth.bit_length() - 1, **common,
        )  # fmt: skip
        carry_chunks[(ceil_div(value_dim, tile.rows), heads, min(len(layout.rows), _SEQUENCES_AT_ONCE))](
            *solved, *store, layout.sizes, layout.rows, layout.offsets,
            VALUE_DIM=value_dim, ROWS=tile.rows, CHUNK=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
            **common,
        )  # fmt: skip
    return v


@triton.jit
def _delta_step(
    q: Pointer, k: Pointer, stride: constexpr, a: Pointer, b: Pointer, gate_stride: constexpr, log_rate: Pointer,
    bias: Pointer, group: constexpr, v: Pointer, v_stride: constexpr, states: Pointer, page_stride: constexpr,
    table: Pointer, table_stride: Scalar, sizes: Pointer, rows: Pointer,
    HEADS: constexpr, KEY_DIM: constexpr, VALUE_DIM: constexpr, WIDTH: constexpr, ROWS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Some rows of one head's state, read once and written once. No earlier kernel of the step writes them."""
    let_next_start(PDL)
    head, token = tl.program_id(1), tl.program_id(2).to(tl.int64)
    if token >= tl.load(sizes + 2):
        wait_for_previous(PDL)
        return
    values, dims = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    page = tl.load(table + tl.load(rows + token) * table_stride).to(tl.int64)
    places = states + page * page_stride + (head * VALUE_DIM + values) * KEY_DIM + dims
    inside = (values < VALUE_DIM) & (dims < KEY_DIM)
    state = tl.load(places, mask=inside, other=0, eviction_policy="evict_first")
    rate, shift = tl.load(log_rate + head), tl.load(bias + head)
    wait_for_previous(PDL)

    own, results = token * stride + head // group * KEY_DIM + dims, v + token * v_stride + head * VALUE_DIM + values
    query, key = tl.load(q + own, mask=dims < KEY_DIM, other=0), tl.load(k + own, mask=dims < KEY_DIM, other=0)
    value = tl.load(results, mask=values < VALUE_DIM, other=0).to(tl.float32)
    gate = token * gate_stride + head
    decay, strength = gates(tl.load(a + gate), tl.load(b + gate), rate, shift)
    query, key = unit(query) * KEY_DIM**-0.5, unit(key)
    state *= tl.exp(decay)
    state += (value - tl.sum(state * key, 1)[:, None]) * strength * key
    tl.store(places, state, mask=inside, eviction_policy="evict_first")
    tl.store(results, tl.sum(state * query, 1)[:, None], mask=values < VALUE_DIM)
