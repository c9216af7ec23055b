"""The filters' floor, found without sorting.

One pass takes the highest score of each group of tokens. Those give a bound on the floor, and the search for it then
reads only the groups that reach the bound: for top-k about k of them, and for top-p few unless the scores are flat.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from plait.ops.cuda.card import FUSE, Block, Pointer, Scalar, ceil_div, power_of_two
from plait.ops.types import Table

_KEY_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}  # that a value can set once it is float32
_GROUP, _AT_ONCE = tl.constexpr(64), tl.constexpr(128)  # tokens, and groups


def cutoff(scores: Tensor, places: Tensor, table: Table) -> Tensor:
    samples, vocabulary = scores.shape
    groups = max(power_of_two(ceil_div(vocabulary, _GROUP.value)), _AT_ONCE.value)
    floors = scores.new_empty(samples, dtype=torch.float32)
    _cutoff[(samples,)](
        scores, places, floors, floors.new_empty(samples, groups), places.new_empty(samples, groups),
        table.temperature, table.top_k, table.top_p, table.min_p,
        VOCABULARY=vocabulary, BITS=_KEY_BITS[scores.dtype], GROUPS=groups, num_warps=32, **FUSE,
    )  # fmt: skip
    return floors


@triton.jit
def _value_of(key: Scalar) -> Scalar:
    """The float whose place among all floats, in order, is this unsigned key."""
    bits = tl.where(key >> 31 == 1, key & 0x7FFFFFFF, key ^ tl.full([], 0xFFFFFFFF, tl.uint32))
    value = bits.to(tl.float32, bitcast=True)
    return tl.where((value != value) & (key >> 31 == 0), float("-inf"), value)


@triton.jit
def _load_groups(scores: Pointer, listed: Pointer, first: Scalar, count: Scalar, LENGTH: constexpr) -> Block:
    """Without a list, in order. What is missing reads as NaN, which like a broken score reaches no floor."""
    groups = first + tl.arange(0, _AT_ONCE)
    if listed is not None:
        groups = tl.load(listed + groups, mask=groups < count, other=LENGTH)
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return tl.load(scores + ids, mask=ids < LENGTH, other=float("nan")).to(tl.float32)


@triton.jit
def _list(maxima: Block, bound: Scalar, listed: Pointer, VOCABULARY: constexpr) -> Scalar:
    """Lists the groups that reach the bound, and gives their number."""
    groups = tl.arange(0, maxima.shape[0])
    reach = (maxima >= bound) & (groups * _GROUP < VOCABULARY)
    ends = tl.cumsum(reach.to(tl.int32), 0)
    tl.store(listed + ends - 1, groups, mask=reach)
    tl.debug_barrier()
    return tl.max(ends)


@triton.jit
def _reaching(
    scores: Pointer, listed: Pointer, count: Scalar, low: Scalar, middle: Scalar, high: Scalar, top: Scalar,
    rate: Scalar, LENGTH: constexpr,
) -> tuple[Scalar, Scalar, Scalar]:  # fmt: skip
    """The mass of the tokens that reach each of three floors. Without a `rate`, their number."""
    over_low = tl.zeros([_AT_ONCE, _GROUP], tl.float32)
    over_middle, over_high = over_low, over_low
    for first in range(0, count, _AT_ONCE):
        values, weights = _load_groups(scores, listed, first, count, LENGTH), 1.0
        if rate is not None:
            weights = tl.exp2((values - top) * rate)
        over_low = tl.where(values >= low, over_low + weights, over_low)
        over_middle = tl.where(values >= middle, over_middle + weights, over_middle)
        over_high = tl.where(values >= high, over_high + weights, over_high)
    return tl.sum(over_low), tl.sum(over_middle), tl.sum(over_high)


@triton.jit
def _search(
    scores: Pointer, listed: Pointer, count: Scalar, target: Scalar, top: Scalar, rate: Scalar,
    LENGTH: constexpr, BITS: constexpr,
) -> Scalar:  # fmt: skip
    """The highest floor that keeps `target` tokens, or that much mass. Each pass settles two bits of it."""
    key = tl.full([], 0, tl.uint32)
    for settled in range(0, BITS, 2):
        unit = tl.full([], 1 << 30, tl.uint32) >> settled
        low, middle, high = _value_of(key + unit), _value_of(key + 2 * unit), _value_of(key + 3 * unit)
        low, middle, high = _reaching(scores, listed, count, low, middle, high, top, rate, LENGTH)
        key += tl.where(low >= target, unit, 0) + tl.where(middle >= target, unit, 0)
        key += tl.where(high >= target, unit, 0)
    return _value_of(key)


@triton.jit
def _cutoff(
    scores: Pointer, rows: Pointer, floors: Pointer, highest: Pointer, listed: Pointer, temperatures: Pointer,
    top_ks: Pointer, top_ps: Pointer, min_ps: Pointer,
    VOCABULARY: constexpr, BITS: constexpr, GROUPS: constexpr,
) -> None:  # fmt: skip
    USED: tl.constexpr = (VOCABULARY + _GROUP - 1) // _GROUP
    sample = tl.program_id(0).to(tl.int64)
    scores, highest, listed = scores + sample * VOCABULARY, highest + sample * GROUPS, listed + sample * GROUPS
    row = tl.load(rows + sample)
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    floor = tl.full([], float("-inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        for first in tl.range(0, USED, _AT_ONCE, num_stages=4):
            values = _load_groups(scores, None, first, USED, VOCABULARY)
            values = tl.where(values == values, values, float("-inf"))
            tl.store(highest + first + tl.arange(0, _AT_ONCE), tl.max(values, 1))
        tl.debug_barrier()
        maxima = tl.load(highest + tl.arange(0, GROUPS), mask=tl.arange(0, GROUPS) < USED, other=float("-inf"))
        top, rate, ranked = tl.max(maxima), 1.4426950408889634 / temperature, (top_k > 0) & (top_k < VOCABULARY)
        if ranked:  # k groups that reach a score have k tokens that do
            floor = _search(highest, None, tl.cdiv(USED, _GROUP), top_k, top, None, USED, BITS)
        count = _list(maxima, floor, listed, VOCABULARY)
        if ranked:
            floor = _search(scores, listed, count, top_k, top, None, VOCABULARY, BITS)
        if top_p < 1:
            mass, _, _ = _reaching(scores, listed, count, floor, floor, floor, top, rate, VOCABULARY)
            # All tokens below this have at most half of the mass that top-p leaves out.
            bound = top + tl.log2((1 - top_p) * mass / (2 * VOCABULARY)) / rate
            count = _list(maxima, tl.maximum(floor, bound), listed, VOCABULARY)
            target = tl.maximum(top_p * mass, 1e-30)
            floor = tl.maximum(floor, _search(scores, listed, count, target, top, rate, VOCABULARY, BITS))
        if min_p > 0:
            floor = tl.maximum(floor, top + temperature * tl.log(min_p))
    tl.store(floors + sample, floor)
