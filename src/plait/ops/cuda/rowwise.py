"""Norms and activations, where a product cannot take them in.

Strides are compiled in: only so does Triton see that rows are aligned when their distance is no multiple of 16.
"""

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
from plait.ops.types import Activation, Norm

_BLOCK = 1024


def rms_norm(
    x: Tensor, norm: Norm, *, gate: Tensor | None = None, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    out, width = x.new_empty(x.shape), len(norm.weight)
    parts, block = x.shape[1] // width, power_of_two(width)
    at_once = max(_BLOCK // block, 1) if parts > 1 else 1
    _rms_norm[(ceil_div(len(x) * parts, at_once),)](
        x, norm.weight, gate, residual, scale, out, len(x) * parts, norm.eps,
        x.stride(0), _stride(gate), _stride(residual), WIDTH=width, PARTS=parts, AT_ONCE=at_once, BLOCK=block,
        num_warps=min(max(block // 512, 4), 16), **card(x.device).launch,
    )  # fmt: skip
    return out


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), x.numel() // len(x))
    _activate[(len(x), ceil_div(out.shape[1], _BLOCK))](
        x, up, out, x.stride(0), x.stride(1) if x.ndim == 3 else None, _stride(up),
        ACTIVATION=activation, HEAD=x.shape[-1], WIDTH=out.shape[1], BLOCK=_BLOCK, **card(x.device).launch,
    )  # fmt: skip
    return out


def cap(x: Tensor, limit: float) -> Tensor:
    _cap[(len(x), ceil_div(x.shape[1], _BLOCK))](
        x, limit, x.stride(0), WIDTH=x.shape[1], BLOCK=_BLOCK, **card(x.device).launch
    )
    return x


def norming(norm: Norm | None) -> tuple[Tensor | None, float]:
    """The weight and the eps, for a kernel that may take a norm in."""
    return (norm.weight, norm.eps) if norm else (None, 0.0)


def _stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


@triton.jit
def activated(x: Block, ACTIVATION: constexpr) -> Block:
    if ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "exact_gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "relu":
        y = tl.maximum(x, 0)
    elif ACTIVATION == "tanh":
        y = capped(x, 1.0)
    else:
        y = tl.sigmoid(x)
    return y


@triton.jit
def capped(x: Block, limit: Scalar) -> Block:
    return (2 * tl.sigmoid(x * (2 / limit)) - 1) * limit


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: Pointer, weight: Pointer, gate: Pointer, residual: Pointer, scale: Pointer, out: Pointer, count: Scalar,
    eps: Scalar, stride: constexpr, gate_stride: constexpr, residual_stride: constexpr,
    WIDTH: constexpr, PARTS: constexpr, AT_ONCE: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    part, dims = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None], tl.arange(0, BLOCK)[None, :]
    row, columns, inside = (part // PARTS).to(tl.int64), part % PARTS * WIDTH + dims, (part < count) & (dims < WIDTH)
    weights = tl.load(weight + dims, mask=dims < WIDTH, other=0)
    if scale is not None:
        factor = tl.load(scale).to(tl.float32)
    wait_for_previous(PDL)
    values = tl.load(x + row * stride + columns, mask=inside, other=0).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + row * gate_stride + columns, mask=inside, other=0).to(tl.float32)
    if residual is not None:
        residuals = tl.load(residual + row * residual_stride + columns, mask=inside, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None] * weights.to(tl.float32)
    if gate is not None:
        values *= activated(gates, "silu")
    if residual is not None:
        values += residuals
    if scale is not None:
        values *= factor
    tl.store(out + row * (PARTS * WIDTH) + columns, values, mask=inside)


@triton.jit
def _activate(
    x: Pointer, up: Pointer, out: Pointer, stride: constexpr, head_stride: constexpr, up_stride: constexpr,
    ACTIVATION: constexpr, HEAD: constexpr, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = columns if head_stride is None else columns // HEAD * head_stride + columns % HEAD
    wait_for_previous(PDL)
    values = activated(tl.load(x + row * stride + sources, mask=columns < WIDTH, other=0).to(tl.float32), ACTIVATION)
    if up is not None:
        values *= tl.load(up + row * up_stride + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit
def _cap(x: Pointer, limit: Scalar, stride: constexpr, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr) -> None:
    let_next_start(PDL)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = x + tl.program_id(0).to(tl.int64) * stride + columns
    wait_for_previous(PDL)
    tl.store(places, capped(tl.load(places, mask=columns < WIDTH, other=0).to(tl.float32), limit), mask=columns < WIDTH)
