"""What the kernels of products share: how they end, and the loop for a single row on the plain cores."""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, wait_for_previous
from plait.ops.cuda.rowwise import activated
from plait.ops.types import Clamp


def gating(gate: str | Clamp | None) -> dict[str, Any]:
    """What `finish` is told of a gate."""
    if isinstance(gate, Clamp):
        return {"GATE": "clamped", "LIMIT": gate.limit, "SLOPE": gate.slope}
    return {"GATE": gate, "LIMIT": None, "SLOPE": None}


@triton.jit
def finish(
    first: Block, second: Block, bias: Pointer, expert: Scalar, columns: Block,
    OUTPUTS: constexpr, GATE: constexpr, LIMIT: constexpr = None, SLOPE: constexpr = None,
) -> Block:  # fmt: skip
    """The bias and the gate. A matrix that is in no stack is expert 0."""
    if bias is not None:
        own = bias + expert * (OUTPUTS if GATE is None else 2 * OUTPUTS) + tl.minimum(columns, OUTPUTS - 1)
        first += tl.load(own).to(tl.float32)
        if GATE is not None:
            second += tl.load(own + OUTPUTS).to(tl.float32)
    if LIMIT is not None:
        first = tl.minimum(first, LIMIT)
        first *= tl.sigmoid(SLOPE * first) * (1 + tl.minimum(tl.maximum(second, -LIMIT), LIMIT))
    elif GATE is not None:
        first = activated(first, GATE) * second
    return first


@triton.jit
def store_result(result: Block, residual: Pointer, out: Pointer, places: Block, mask: Block) -> None:
    if residual is not None:
        result += tl.load(residual + places, mask=mask).to(tl.float32)
    tl.store(out + places, result, mask=mask)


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
