"""The experts' two products: for each pair of a token and a slot alone, or for the pairs of each expert together."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.products import finish, row_products, store_result


@triton.jit
def _mix(
    results: Block, experts: Block, weights: Block, same: Pointer, residual: Pointer, out: Pointer, places: Block,
    inside: Block,
) -> None:  # fmt: skip
    """`results` is [slots, columns]. `same` is what an identity expert gives."""
    if same is not None:
        results = tl.where((experts < 0)[:, None], tl.load(same + places, mask=inside).to(tl.float32)[None, :], results)
    store_result(tl.sum(results * weights[:, None], 0), residual, out, places, inside)


@triton.jit
def pair_up(
    x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, ids: Pointer, norm: Pointer, eps: Scalar,
    SLOTS: constexpr, OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, LIMIT: constexpr, SLOPE: constexpr,
    TILE: constexpr, DEPTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    wait_for_previous(PDL)
    let_next_start(PDL)  # only now, so that `pair_down` may read the ids before it waits
    pair, columns = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    expert = tl.load(ids + pair).to(tl.int64)
    if expert >= 0:
        source, own = x + pair // SLOTS * INPUTS, weight + expert * (2 * OUTPUTS * INPUTS)
        first, second = row_products(source, own, columns, norm, eps, OUTPUTS, INPUTS, GATE, TILE, DEPTH, False)
        inner = finish(first, second, bias, expert, columns, OUTPUTS, GATE, LIMIT, SLOPE)
        tl.store(out + pair * OUTPUTS + columns, inner, mask=columns < OUTPUTS)


@triton.jit
def pair_down(
    x: Pointer, weight: Pointer, bias: Pointer, ids: Pointer, weights: Pointer, same: Pointer, residual: Pointer,
    out: Pointer,
    SLOTS: constexpr, WIDTH: constexpr, OUTPUTS: constexpr, INPUTS: constexpr, TILE: constexpr, DEPTH: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """A program takes a few columns of all of one token's slots, so it can add them up as well."""
    let_next_start(PDL)
    token, slots, columns = tl.program_id(1), tl.arange(0, WIDTH), tl.program_id(0) * TILE + tl.arange(0, TILE)
    pairs = token * SLOTS + slots
    experts = tl.load(ids + pairs, mask=slots < SLOTS, other=-1, cache_modifier=".cg")
    shares = tl.load(weights + pairs, mask=slots < SLOTS, other=0, cache_modifier=".cg")
    lines = experts[:, None].to(tl.int64) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)[None, :]
    sums = tl.zeros([WIDTH, TILE, DEPTH], tl.float32)
    for begin in tl.static_range(0, INPUTS, DEPTH):
        inputs = begin + tl.arange(0, DEPTH)[None, None, :]
        inside = (experts >= 0)[:, None, None] & (inputs < INPUTS)
        block = tl.load(weight + lines[:, :, None] * INPUTS + inputs, inside, 0, eviction_policy="evict_first")
        if begin == 0:
            wait_for_previous(PDL)
        sums += block.to(tl.float32) * tl.load(x + pairs[:, None, None] * INPUTS + inputs, inside, 0).to(tl.float32)
    results = tl.sum(sums, 2)
    if bias is not None:
        results += tl.load(bias + lines, mask=(experts >= 0)[:, None], other=0).to(tl.float32)
    _mix(results, experts, shares, same, residual, out, token * OUTPUTS + columns, columns < OUTPUTS)


@triton.jit
def find_pairs(
    counts: Pointer, members: Pointer, tokens: Scalar, tile: Scalar, EXPERTS: constexpr, ROWS: constexpr
) -> tuple[Scalar, Block, Block]:
    """The expert that has this tile, or -1; and as [1, ROWS], the tile's pairs and which of them exist."""
    index = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + index)
    tiles = tl.cdiv(sizes, ROWS)
    skipped = (tile - tl.cumsum(tiles, 0) + tiles) * ROWS  # by each expert, were the tile its own
    found = tl.max(tl.where((skipped >= 0) & (skipped < sizes), index.to(tl.int64) << 32 | skipped, -1))
    expert, places = tl.maximum(found, 0) >> 32, tl.maximum(found, 0).to(tl.int32) + tl.arange(0, ROWS)
    listed = tl.load(members + expert * tokens + places, mask=places < tokens, other=0)
    live = (places < tl.load(counts + expert))[None, :]
    return found >> 32, tl.where(live, listed[None, :], 0).to(tl.int64), live


@triton.jit(do_not_specialize=["tokens"])
def grouped(
    x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, counts: Pointer, members: Pointer, tokens: Scalar,
    EXPERTS: constexpr, SLOTS: constexpr, OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, LIMIT: constexpr,
    SLOPE: constexpr, ROWS: constexpr, TILE: constexpr, DEPTH: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program takes up to ROWS pairs of one expert. `out` has a row for each pair, and `x` one for SLOTS of them."""
    let_next_start(PDL)
    wait_for_previous(PDL)
    expert, pairs, live = find_pairs(counts, members, tokens, tl.program_id(1), EXPERTS, ROWS)
    if expert >= 0:
        columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
        weight += expert * (OUTPUTS * INPUTS if GATE is None else 2 * OUTPUTS * INPUTS)
        weights, sources = weight + tl.minimum(columns, OUTPUTS - 1) * INPUTS, x + pairs // SLOTS * INPUTS

        first, second = tl.zeros([TILE, ROWS], tl.float32), tl.zeros([TILE, ROWS], tl.float32)
        for begin in range(0, INPUTS, DEPTH):
            inputs = begin + tl.arange(0, DEPTH)
            inside = inputs < INPUTS if INPUTS % DEPTH else tl.full([DEPTH], True, tl.int1)
            values = tl.load(sources + inputs[:, None], mask=inside[:, None] & live, other=0)
            block = tl.load(weights + inputs[None, :], mask=inside[None, :], other=0)
            first = tl.dot(block, values, first, input_precision="ieee")
            if GATE is not None:
                block = tl.load(weights + OUTPUTS * INPUTS + inputs[None, :], mask=inside[None, :], other=0)
                second = tl.dot(block, values, second, input_precision="ieee")
        result = finish(first, second, bias, expert, columns, OUTPUTS, GATE, LIMIT, SLOPE)
        tl.store(out + pairs * OUTPUTS + columns, result, mask=live & (columns < OUTPUTS))


@triton.jit
def combine(
    results: Pointer, ids: Pointer, weights: Pointer, same: Pointer, residual: Pointer, out: Pointer,
    SLOTS: constexpr, WIDTH: constexpr, OUTPUTS: constexpr, TILE: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    token, slots = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    pairs, columns = token * SLOTS + slots, tl.program_id(1) * TILE + tl.arange(0, TILE)
    wait_for_previous(PDL)
    experts = tl.load(ids + pairs, mask=slots < SLOTS, other=-1)
    shares = tl.load(weights + pairs, mask=slots < SLOTS, other=0)
    computed = (experts >= 0)[:, None] & (columns < OUTPUTS)[None, :]
    own = tl.load(results + pairs[:, None] * OUTPUTS + columns[None, :], mask=computed, other=0).to(tl.float32)
    _mix(own, experts, shares, same, residual, out, token * OUTPUTS + columns, columns < OUTPUTS)
