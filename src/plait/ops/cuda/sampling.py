"""Grammars' masks and the Gumbel-max draw."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import FUSE, Block, Pointer, Scalar, ceil_div, power_of_two
from plait.ops.reference import sampling as reference
from plait.ops.types import Masks, Table

_MIX_FIRST, _MIX_SECOND = tl.constexpr(reference.MIX_FIRST), tl.constexpr(reference.MIX_SECOND)
_SERIES_BELOW = tl.constexpr(1 / 64)  # where log(1 - u) loses digits and a short series does not
_RACE_BLOCK = 2048
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def mask(scores: Tensor, masks: Masks) -> Tensor:
    (samples, vocabulary), out = scores.shape, torch.empty_like(scores)
    _mask[(samples, ceil_div(vocabulary, _RACE_BLOCK))](
        scores, out, masks.allowed, masks.rows, masks.allowed.stride(0), VOCABULARY=vocabulary, BLOCK=_RACE_BLOCK,
        **FUSE,
    )  # fmt: skip
    return out


def sample(scores: Tensor, places: Tensor, table: Table, floors: Tensor | None) -> Tensor:
    samples, vocabulary = scores.shape
    blocks = ceil_div(vocabulary, _RACE_BLOCK)
    bests, winners = scores.new_empty(samples, blocks, dtype=torch.float32), places.new_empty(samples, blocks)
    tokens = places.new_empty(samples)
    _race[(samples, blocks)](
        scores, places, floors, bests, winners, table.temperature, table.seed_low, table.seed_high,
        table.prompt_lengths, places.stride(0), VOCABULARY=vocabulary, BLOCK=_RACE_BLOCK, **FUSE,
    )  # fmt: skip
    _final[(samples,)](bests, winners, tokens, BLOCKS=blocks, WIDTH=power_of_two(blocks), num_warps=1, **FUSE)
    return tokens


def perturb(scores: Tensor, places: Tensor, table: Table) -> Tensor:
    out = torch.empty_like(scores, dtype=torch.float32)
    _race[(len(scores), ceil_div(scores.shape[1], _RACE_BLOCK))](
        scores, places, None, out, None, table.temperature, table.seed_low, table.seed_high,
        table.prompt_lengths, places.stride(0), VOCABULARY=scores.shape[1], BLOCK=_RACE_BLOCK, **FUSE,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["words"])
def _mask(
    scores: Pointer, out: Pointer, allowed: Pointer, rows: Pointer, words: Scalar,
    VOCABULARY: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    sample, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = sample.to(tl.int64) * VOCABULARY + ids, ids < VOCABULARY
    bits = tl.load(allowed + tl.load(rows + sample) * words + ids // 32, mask=inside) >> ids % 32
    tl.store(out + cells, tl.load(scores + cells, mask=inside & (bits & 1 == 1), other=float("-inf")), mask=inside)


@triton.jit
def _mix(x: Block) -> Block:
    x = (x ^ x >> 16) * _MIX_FIRST
    x = (x ^ x >> 15) * _MIX_SECOND
    return x ^ x >> 15


@triton.jit
def _log(x: Block) -> Block:
    """Within 2e-7, or a few last bits, in one instruction where `tl.log` takes twenty."""
    if _INTERPRETED:
        y = tl.log2(x)
    else:
        y = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], dtype=tl.float32, is_pure=True, pack=1)
    return y * 0.6931471805599453


@triton.jit
def _gumbel(seed_low: Scalar, seed_high: Scalar, index: Scalar, ids: Block) -> Block:
    first = _mix(seed_low + _mix(index + 1))
    second = _mix(seed_high ^ _mix(first + index))
    bits = _mix(_mix(ids + first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
    return -_log(tl.where(uniform < _SERIES_BELOW, series, -_log(1 - uniform)))


@triton.jit(do_not_specialize=["places_stride"])
def _race(
    scores: Pointer, places: Pointer, floors: Pointer, bests: Pointer, winners: Pointer, temperatures: Pointer,
    seed_low: Pointer, seed_high: Pointer, prompt_lengths: Pointer, places_stride: Scalar,
    VOCABULARY: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Without `winners`, `bests` takes every token's value."""
    sample, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(scores + sample.to(tl.int64) * VOCABULARY + ids, mask=ids < VOCABULARY, other=float("-inf"))
    values = tl.where(values == values, values, float("-inf")).to(tl.float32)
    row = tl.load(places + sample)
    temperature = tl.load(temperatures + row)
    noisy = temperature > 0
    if floors is not None:
        values = tl.where(values < tl.load(floors + sample), float("-inf"), values)
        noisy &= tl.max(values) > float("-inf")
    if noisy:
        index = tl.load(places + places_stride + sample) + 1 - tl.load(prompt_lengths + row)
        low, high = tl.load(seed_low + row).to(tl.uint32), tl.load(seed_high + row).to(tl.uint32)
        values = values / temperature + _gumbel(low, high, index.to(tl.uint32), ids.to(tl.uint32))
    if winners is None:
        tl.store(bests + sample.to(tl.int64) * VOCABULARY + ids, values, mask=ids < VOCABULARY)
    else:
        best, place = tl.max(values, 0, return_indices=True)
        tl.store(bests + sample * tl.num_programs(1) + block, best)
        tl.store(winners + sample * tl.num_programs(1) + block, block * BLOCK + place)


@triton.jit
def _final(bests: Pointer, winners: Pointer, tokens: Pointer, BLOCKS: constexpr, WIDTH: constexpr) -> None:
    sample, blocks = tl.program_id(0), tl.arange(0, WIDTH)
    best = tl.argmax(tl.load(bests + sample * BLOCKS + blocks, mask=blocks < BLOCKS, other=float("-inf")), 0)
    tl.store(tokens + sample, tl.load(winners + sample * BLOCKS + best))
