"""The product of several rows with a quantized matrix on the tensor cores, and what readies its inputs."""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, prefetch, wait_for_previous
from plait.ops.cuda.codes import FP8_MAX, bits_of, to_fp8, weights_of
from plait.ops.cuda.described import banded
from plait.ops.cuda.expert_products import find_pairs
from plait.ops.cuda.packing import load_group
from plait.ops.cuda.products import finish, store_result


@triton.jit
def ready(
    x: Pointer, stride: constexpr, norm: Pointer, eps: Scalar, order: Pointer, ids: Pointer, out: Pointer,
    gains: Pointer,
    INPUTS: constexpr, PADDED: constexpr, PLANE: constexpr, SLOTS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Norms a row and puts it in its matrix's order. With `gains`, it rounds it to FP8, laid out as weights are."""
    wait_for_previous(PDL and ids is not None)  # the kernel after it may read the ids at once
    let_next_start(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inputs, inside = columns, columns < INPUTS
    if order is not None:
        order += 0 if ids is None else tl.maximum(tl.load(ids + row), 0) * INPUTS
        inputs = tl.load(order + columns, mask=inside, other=0)
    if norm is not None:
        weights = tl.load(norm + inputs, mask=inside, other=0)
    wait_for_previous(PDL and ids is None)
    values = tl.load(x + row // SLOTS * stride + inputs, mask=inside, other=0).to(tl.float32)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / INPUTS + eps) * weights.to(tl.float32)
    if gains is None:
        tl.store(out + row * INPUTS + columns, values, mask=inside)
    else:
        gain = tl.maximum(tl.max(tl.abs(values)), 1e-20) / FP8_MAX
        codes = to_fp8(values * (1 / gain)).reshape(BLOCK // (2 * PLANE), 2, PLANE).permute(0, 2, 1).reshape(BLOCK)
        tl.store(out + row * PADDED + columns, codes, mask=columns < PADDED)
        tl.store(gains + row, gain)


@triton.jit
def _widened_pass(
    sums: Block, sources: Block, live: Block, words: Block, groups: Pointer, lines: Block, begin: Scalar,
    CODE: constexpr, INPUTS: constexpr, PADDED: constexpr, GROUP: constexpr, SHARING: constexpr, ZEROS: constexpr,
    PLANE: constexpr, DEPTH: constexpr, WHOLE: constexpr,
) -> Block:  # fmt: skip
    """With weights that are brought to the inputs' type. Unless WHOLE, a pass may reach past the inputs.

    A pass that is shorter than a run takes a half of each of its planes.
    """
    RUN: tl.constexpr = 16 // bits_of(CODE) * PLANE
    TAKEN: tl.constexpr = PLANE if DEPTH >= RUN else PLANE // 2
    index = tl.arange(0, 16 if GROUP == 16 else TAKEN)
    if DEPTH < RUN:
        index, begin = index + begin // DEPTH % 2 * TAKEN, begin // RUN * RUN
    for run in tl.static_range(0, DEPTH, RUN):
        first = begin + run if WHOLE else tl.minimum(begin + run, PADDED - RUN)
        for part in tl.static_range(0, TAKEN, index.shape[0]):
            own = tl.load(words + first // RUN * PLANE + part + index[None, :])
            for plane in tl.static_range(0, RUN, PLANE):
                zero, scale = load_group(groups, lines, begin, run + plane + part, CODE, INPUTS, GROUP, SHARING, ZEROS)
                inputs = begin + run + plane + part + index[:, None]
                values = tl.load(sources + inputs, mask=live if WHOLE else live & (inputs < INPUTS), other=0)
                weights = weights_of(own, plane * 16 // RUN, zero, scale, CODE, groups is not None, values.dtype)
                sums = tl.dot(weights, values, sums, input_precision="ieee")
    return sums


@triton.jit
def _block_scale(groups: Pointer, lines: Block, begin: Scalar, INPUTS: constexpr, GROUP: constexpr) -> Block:
    scale = load_group(groups, lines, begin, 0, "fp8", INPUTS, GROUP, 1, False)[1]
    return tl.where(scale == 0, 2.0**-40, scale)


@triton.jit(do_not_specialize=["count"])
def packed_rows(
    x: Pointer, stride: constexpr, gains: Pointer, words: Pointer, groups: Pointer, factors: Pointer, bias: Pointer,
    residual: Pointer, out: Pointer, parts: Pointer, arrivals: Pointer, counts: Pointer, members: Pointer,
    count: Scalar,
    CODE: constexpr, INPUTS: constexpr, PADDED: constexpr, GROUP: constexpr, SHARING: constexpr, ZEROS: constexpr,
    OUTPUTS: constexpr, SLOTS: constexpr, EXPERTS: constexpr, GATE: constexpr, LIMIT: constexpr, SLOPE: constexpr,
    PLANE: constexpr, ROWS: constexpr, TILE: constexpr, DEPTH: constexpr, SPLITS: constexpr, STAGES: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """With `gains`, both `x` and `words` are FP8. With `counts`, the rows are an expert's pairs, as in `grouped`.

    Of a gated matrix it takes 8 gates and then their 8 partners, which leaves the two sums in one thread.
    """
    HALVES: tl.constexpr = 1 if GATE is None else 2
    ACROSS: tl.constexpr = (OUTPUTS * HALVES + TILE - 1) // TILE
    SHARE: tl.constexpr = (PADDED + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    WHOLE: tl.constexpr = SHARE * SPLITS == INPUTS
    WIDTH: tl.constexpr = PADDED * bits_of(CODE) // 16 if gains is None else PADDED
    let_next_start(PDL)
    tile, split, index = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)[:, None]
    block, across = banded(tile, tl.num_programs(0) // ACROSS, ACROSS)
    column = across * (TILE // HALVES)
    own = tl.minimum(column + index // (8 * HALVES) * 8 + index % 8, OUTPUTS - 1)
    lines = (index // 8 % HALVES * OUTPUTS + own).to(tl.int64)
    if counts is None:
        expert, rows = 0, (block * ROWS + tl.arange(0, ROWS))[None, :].to(tl.int64)
        live, ahead = rows < count, split * SHARE * WIDTH // PADDED + tl.arange(0, 4)[None, :] * 64
        prefetch(words + lines * WIDTH + tl.minimum(ahead, WIDTH - 1), PDL)
        wait_for_previous(PDL)
    else:
        wait_for_previous(PDL)
        expert, rows, live = find_pairs(counts, members, count, block, EXPERTS, ROWS)
        if expert < 0:
            return
        lines += expert * (HALVES * OUTPUTS)

    factor = tl.load(factors + lines)
    if gains is not None:
        gain = tl.load(gains + rows // SLOTS, mask=live, other=0)
    sums, sources, words = tl.zeros([TILE, ROWS], tl.float32), x + rows // SLOTS * stride, words + lines * WIDTH
    for done in tl.range(0, SHARE, DEPTH, num_stages=STAGES):
        begin = split * SHARE + done
        if gains is None:
            sums = _widened_pass(
                sums, sources, live, words, groups, lines, begin, CODE, INPUTS, PADDED, GROUP, SHARING, ZEROS, PLANE,
                DEPTH, WHOLE,
            )  # fmt: skip
        else:
            inputs = begin + tl.arange(0, DEPTH)
            values = tl.load(sources + inputs[:, None], live if WHOLE else live & (inputs < PADDED)[:, None], 0.0)
            weights = tl.load(words + inputs[None, :], True if WHOLE else (inputs < PADDED)[None, :], 0.0)
            if groups is not None:  # the sums move to each block's scale, since a second set of them would not fit
                before = _block_scale(groups, lines, tl.maximum(begin - DEPTH, 0), INPUTS, GROUP)
                sums *= before / _block_scale(groups, lines, begin, INPUTS, GROUP)
            sums = tl.dot(weights, values, sums)
    if gains is not None and groups is not None:
        sums *= _block_scale(groups, lines, (split + 1) * SHARE - DEPTH, INPUTS, GROUP)

    if SPLITS > 1:  # the last program to arrive adds the parts, in a fixed order so that the result is always the same
        parts += tile * (SPLITS * TILE * ROWS) + index * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(parts + split * (TILE * ROWS), sums)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) < SPLITS - 1:
            return
        tl.store(arrivals + tile, 0)
        sums = tl.zeros([TILE, ROWS], tl.float32)
        for part in tl.static_range(SPLITS):
            sums += tl.load(parts + part * (TILE * ROWS), cache_modifier=".cg")
    sums *= factor
    if gains is not None:
        sums *= gain
    second, columns = sums, column + tl.arange(0, TILE // HALVES)[:, None]
    if GATE is not None:
        sums, second = sums.reshape(TILE // 16, 2, 8, ROWS).permute(0, 2, 3, 1).reshape(TILE // 2, ROWS, 2).split()
    result = finish(sums, second, bias, expert, columns, OUTPUTS, GATE, LIMIT, SLOPE)
    store_result(result, residual, out, rows * OUTPUTS + columns, live & (columns < OUTPUTS))
