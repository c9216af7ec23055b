"""The products of one row with a few rows of a matrix, on the plain cores."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, wait_for_previous


@triton.jit
def row_products(
    x: Pointer, weight: Pointer, columns: Block, norm: Pointer, eps: Scalar,
    OUTPUTS: constexpr, INPUTS: constexpr, GATE: constexpr, TILE: constexpr, DEPTH: constexpr, PDL: constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """Of norm(x) with these rows of the weights, and with a gate, of their second half too. It waits before `x`."""
    weights = weight + tl.minimum(columns, OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS
    first, second = tl.zeros([TILE, DEPTH], tl.float32), tl.zeros([TILE, DEPTH], tl.float32)
    squares = tl.zeros([1, DEPTH], tl.float32)
    for begin in tl.static_range(0, INPUTS, DEPTH):
        inputs = begin + tl.arange(0, DEPTH)[None, :]
        inside = inputs < INPUTS
        first_weights = tl.load(weights + inputs, mask=inside, other=0, eviction_policy="evict_first")
        if GATE is not None:
            second_weights = tl.load(
                weights + OUTPUTS * INPUTS + inputs, mask=inside, other=0, eviction_policy="evict_first"
            )
        if norm is not None:
            scale = tl.load(norm + inputs, mask=inside, other=0)
        if begin == 0:
            wait_for_previous(PDL)
        values = tl.load(x + inputs, mask=inside, other=0).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= scale.to(tl.float32)
        first += first_weights.to(tl.float32) * values
        if GATE is not None:
            second += second_weights.to(tl.float32) * values
    factor = 1.0
    if norm is not None:
        factor = tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    return tl.sum(first, 1) * factor, tl.sum(second, 1) * factor
