"""The norm and the gate, where a product cannot take them in."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import (
    Block,
    Pointer,
    Scalar,
    card,
    ceil_div,
    let_next_start,
    power_of_two,
    wait_for_previous,
)
from plait.ops.types import Norm

_GATE_BLOCK = 1024


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    rows, width = x.shape
    out, block = x.new_empty(rows, width), power_of_two(width)
    _rms_norm[(rows,)](
        x, norm.weight, out, x.stride(0), norm.eps, WIDTH=width, BLOCK=block,
        num_warps=min(max(block // 512, 4), 16), **card(x.device).launch,
    )  # fmt: skip
    return out


def gate(both: Tensor) -> Tensor:
    rows, width = both.shape[0], both.shape[1] // 2
    out = both.new_empty(rows, width)
    _gate[(rows, ceil_div(width, _GATE_BLOCK))](both, out, WIDTH=width, BLOCK=_GATE_BLOCK, **card(both.device).launch)
    return out


@triton.jit
def gated(gate: Block, up: Block) -> Block:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _rms_norm(
    x: Pointer, weight: Pointer, out: Pointer, stride: Scalar, eps: Scalar,
    WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scale = tl.load(weight + columns, mask=columns < WIDTH, other=0)
    wait_for_previous(PDL)
    values = tl.load(x + row * stride + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values * scale.to(tl.float32), mask=columns < WIDTH)


@triton.jit
def _gate(both: Pointer, out: Pointer, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr) -> None:
    let_next_start(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(PDL)
    gate = tl.load(both + row * 2 * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    up = tl.load(both + row * 2 * WIDTH + WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gated(gate, up), mask=columns < WIDTH)
