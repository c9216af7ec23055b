"""The product of one row with a quantized matrix, on the plain cores: a mask and a multiply-add for each integer."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.codes import bits_of, deficit, is_integer, tiny
from plait.ops.cuda.packing import load_group
from plait.ops.cuda.products import finish, store_result

Blocks: TypeAlias = tl.tuple  # a tuple of them

_SHORTFALL = tl.constexpr(60)  # the power of two by which sums fall short, since inputs cannot make up all of `tiny`


@triton.jit
def _quarters(x: Block) -> tuple[Block, Block, Block, Block]:
    even, odd = x.reshape(x.shape[0], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _load_eights(row: Pointer, firsts: Block, INPUTS: constexpr) -> Blocks:
    """Eight neighbours for each thread, in loads of 16 bytes.

    Triton would spread a wider load over two threads, and Triton 3.6's assembler gets the shuffles that follow wrong.
    """
    if row.dtype.element_ty == tl.float32:
        inputs = firsts[:, None] + tl.arange(0, 4)[None, :]
        low, high = tl.load(row + inputs, inputs < INPUTS, 0), tl.load(row + inputs + 4, inputs + 4 < INPUTS, 0)
    else:
        inputs = firsts[:, None] + tl.arange(0, 8)[None, :]
        both = tl.load(row + inputs, inputs < INPUTS, 0).to(tl.float32)
        low, high = both.reshape(firsts.shape[0], 2, 4).permute(0, 2, 1).split()
    return _quarters(low) + _quarters(high)


@triton.jit
def _load_plane(
    x: Pointer, norm: Pointer, firsts: Block, squares: Block, AT: constexpr, CODE: constexpr, INPUTS: constexpr
) -> tuple[Blocks, Block]:
    """The eight inputs as the codes at this bit want them, and then their sum; and `squares` with theirs added."""
    values, total = _load_eights(x, firsts, INPUTS), tl.zeros_like(squares)
    if norm is not None:
        weights = _load_eights(norm, firsts, INPUTS)
    raised: Blocks = ()
    for index in tl.static_range(8):
        value = values[index]
        if norm is not None:
            squares += value * value
            value *= weights[index]
        total += value
        raised += (value * 2.0 ** (deficit(CODE, AT + index % 2 * 16) - _SHORTFALL),)
    return raised + (total * 2.0**-_SHORTFALL,), squares  # noqa: RUF005 (Triton cannot unpack into a tuple)


@triton.jit
def _joined(parts: Blocks, FIRST: constexpr, STEP: constexpr, COUNT: constexpr) -> Block:
    """Along further axes of two, which stay within a thread."""
    if STEP == COUNT:
        whole = parts[FIRST]
    else:
        whole = tl.join(_joined(parts, FIRST, 2 * STEP, COUNT), _joined(parts, FIRST + STEP, 2 * STEP, COUNT))
    return whole


@triton.jit
def _load_line(
    words: Pointer, groups: Pointer, line: Scalar, chunks: Block, firsts: Block,
    CODE: constexpr, INPUTS: constexpr, PADDED: constexpr, GROUP: constexpr, SHARING: constexpr, ZEROS: constexpr,
    PLANE: constexpr, PLANES: constexpr,
) -> tuple[Block, Blocks]:  # fmt: skip
    """A row's words, and the zero point and scale of every so many PLANES."""
    places = words + line * (PADDED * bits_of(CODE) // 32) + (chunks[:, None] * 4 + tl.arange(0, 4)[None, :])
    own = tl.load(places, mask=(firsts < PADDED)[:, None], other=0, eviction_policy="evict_first")
    found: Blocks = ()
    for plane in tl.static_range(0, 16 // bits_of(CODE), PLANES):
        begin, offset = firsts // 128 * 128, firsts % 128 + plane * PLANE
        found += (load_group(groups, line, begin, offset, CODE, INPUTS, GROUP, SHARING, ZEROS),)
    return own, found


@triton.jit
def _add_line(total: Block, line: Blocks, planes: Blocks, CODE: constexpr, PLANES: constexpr) -> Block:
    """The products make one chain for each scale."""
    BITS: tl.constexpr = bits_of(CODE)
    words, groups = _quarters(line[0]), line[1]
    for group in tl.static_range(16 // BITS // PLANES):
        plain = planes[group * PLANES][8]
        for plane in tl.static_range(group * PLANES + 1, (group + 1) * PLANES):
            plain += planes[plane][8]
        sums = -groups[group][0] * plain if is_integer(CODE) else tl.zeros_like(plain)
        for plane in tl.static_range(group * PLANES, (group + 1) * PLANES):
            for index in tl.static_range(8):
                sums += tiny(words[index // 2], plane * BITS + index % 2 * 16, CODE) * planes[plane][index]
        total += sums * groups[group][1]
    return total


@triton.jit
def packed_row(
    x: Pointer, words: Pointer, groups: Pointer, factors: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    ids: Pointer, norm: Pointer, eps: Scalar,
    CODE: constexpr, INPUTS: constexpr, PADDED: constexpr, GROUP: constexpr, SHARING: constexpr, ZEROS: constexpr,
    OUTPUTS: constexpr, SLOTS: constexpr, GATE: constexpr, LIMIT: constexpr, SLOPE: constexpr, TILE: constexpr,
    PLANE: constexpr, CHUNKS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """With `ids`, a row of `out` is a pair of a token and an expert, and a row of `x` serves SLOTS of them.

    `words` are int32 here. A thread takes a chunk of four, which is 8 inputs of each plane, from each of TILE rows.
    Those rows are no axis of a block, since Triton 3.6 would spread them over threads and 3.9 would not.
    """
    BITS: tl.constexpr = bits_of(CODE)
    RUN: tl.constexpr = 16 // BITS * PLANE
    HALVES: tl.constexpr = 1 if GATE is None else 2
    PLANES: tl.constexpr = 16 // BITS if GROUP % RUN == 0 else 1 if GROUP % (2 * PLANE) else 2  # with one scale
    ROUTED: tl.constexpr = ids is not None and GATE is not None  # by the kernel just before
    wait_for_previous(PDL and ROUTED)
    let_next_start(PDL)
    pair, index, expert = tl.program_id(1), tl.arange(0, TILE), tl.zeros([], tl.int64)
    if ids is not None:
        expert = tl.load(ids + pair, cache_modifier=".cg").to(tl.int64)
        if expert < 0:
            wait_for_previous(PDL)
            return
    column = tl.program_id(0) * (TILE // HALVES)
    lines = (expert * HALVES + index % HALVES) * OUTPUTS + tl.minimum(column + index // HALVES, OUTPUTS - 1)
    factor, squares = tl.load(factors + lines), tl.zeros([CHUNKS], tl.float32)
    x += pair // SLOTS * INPUTS
    totals = (squares,) * TILE
    for begin in range(0, PADDED * BITS // 128, CHUNKS):
        chunks = begin + tl.arange(0, CHUNKS)
        firsts = chunks * 8 // PLANE * RUN + chunks * 8 % PLANE
        loaded: Blocks = ()
        for own in tl.static_range(TILE):
            line = (expert * HALVES + own % HALVES) * OUTPUTS + tl.minimum(column + own // HALVES, OUTPUTS - 1)
            loaded += (_load_line(
                words, groups, line, chunks, firsts, CODE, INPUTS, PADDED, GROUP, SHARING, ZEROS, PLANE, PLANES
            ),)  # fmt: skip
        wait_for_previous(PDL and not ROUTED)
        planes: Blocks = ()
        for plane in tl.static_range(16 // BITS):
            inputs, squares = _load_plane(x, norm, firsts + plane * PLANE, squares, plane * BITS, CODE, INPUTS)
            planes += (inputs,)
        before, totals = totals, ()
        for own in tl.static_range(TILE):
            totals += (_add_line(before[own], loaded[own], planes, CODE, PLANES),)

    first = tl.sum(_joined(totals, 0, 1, TILE).reshape(CHUNKS, TILE), 0) * 2.0**_SHORTFALL * factor
    if norm is not None:
        first *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    second, columns = first, column + tl.arange(0, TILE // HALVES)
    if GATE is not None:
        first, second = first.reshape(TILE // 2, 2).split()
    result = finish(first, second, bias, expert, columns, OUTPUTS, GATE, LIMIT, SLOPE)
    store_result(result, residual, out + pair * OUTPUTS, columns, columns < OUTPUTS)
