"""The gated delta rule for a ragged batch of prompts, a chunk of tokens at a time.

With G the decays summed from the chunk's start, and D[i, j] = exp(G[i] - G[j]) for j <= i:

    updates = solve(I + below_diagonal(strength * D * k @ k.T), strength * (v - exp(G) * k @ S.T))
    out     = exp(G) * q @ S.T + (D * q @ k.T) @ updates
    S       = exp(G[-1]) * S + updates.T @ (D[-1] * k)

What does not depend on the state S is worked out for all chunks at once. A second kernel then walks each sequence.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import Block, Pointer, Scalar, let_next_start, wait_for_previous
from plait.ops.cuda.ragged import find_tile, tile_ends


@triton.jit
def unit(x: Block) -> Block:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def gates(a: Block, b: Block, log_rate: Scalar, bias: Scalar) -> tuple[Block, Block]:
    """The logarithm of the decay, and the strength of the update."""
    x = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return -tl.exp(log_rate) * softplus, tl.sigmoid(b.to(tl.float32))


@triton.jit
def _invert(lower: Block, CHUNK: constexpr, LEVELS: constexpr, KIND: constexpr) -> Block:
    """(I + lower)^-1, by diagonal blocks that double in size. A series in powers of `lower` would cancel badly."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        corners, blocks = tl.where((row ^ column) >> level == 1, lower, 0.0).to(KIND), inverse.to(KIND)
        inverse -= tl.dot(tl.dot(blocks, corners, input_precision="ieee").to(KIND), blocks, input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=["count"])
def solve_chunks(
    q: Pointer, k: Pointer, stride: constexpr, a: Pointer, b: Pointer, gate_stride: constexpr, log_rate: Pointer,
    bias: Pointer, group: constexpr, queries: Pointer, keys: Pointer, solvers: Pointer, readers: Pointer,
    decays: Pointer, count: Scalar, sizes: Pointer, offsets: Pointer,
    HEADS: constexpr, KEY_DIM: constexpr, WIDTH: constexpr, SEQUENCES: constexpr, CHUNK: constexpr, LEVELS: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    KIND: tl.constexpr = keys.dtype.element_ty
    head, ends = tl.program_id(0), tile_ends(sizes, offsets, SEQUENCES, CHUNK, True)
    index, dims = tl.arange(0, CHUNK), tl.arange(0, WIDTH)[None, :]
    wait_for_previous(PDL)
    for tile in range(tl.program_id(1), tl.max(ends), tl.num_programs(1)):
        _, _, first, left = find_tile(ends, offsets, tile, CHUNK)
        tokens, live = first.to(tl.int64) + index, index < left
        own, inside = tokens[:, None] * stride + head // group * KEY_DIM + dims, live[:, None] & (dims < KEY_DIM)
        query = (unit(tl.load(q + own, mask=inside, other=0)) * KEY_DIM**-0.5).to(KIND)
        key = unit(tl.load(k + own, mask=inside, other=0)).to(KIND)
        gate = tokens * gate_stride + head
        decay, strength = gates(
            tl.load(a + gate, mask=live, other=0), tl.load(b + gate, mask=live, other=0),
            tl.load(log_rate + head), tl.load(bias + head),
        )  # fmt: skip
        decay = tl.cumsum(tl.where(live, decay, 0.0), 0)
        entries, stored = head.to(tl.int64) * count + tokens, live[:, None]
        tl.store(decays + entries, decay, mask=live)
        tl.store(queries + entries[:, None] * WIDTH + dims, query * tl.exp(decay)[:, None], mask=stored)
        tl.store(keys + entries[:, None] * WIDTH + dims, key, mask=stored)

        row, column = index[:, None], index[None, :]
        between = tl.exp(tl.minimum(decay[:, None] - decay[None, :], 0.0))
        reader = tl.where(row >= column, tl.dot(query, tl.trans(key), input_precision="ieee") * between, 0.0)
        tl.store(readers + entries[:, None] * CHUNK + column, reader, mask=stored)
        overlaps = tl.dot(key, tl.trans(key), input_precision="ieee") * between * strength[:, None]
        inverse = _invert(tl.where(row > column, overlaps, 0.0), CHUNK, LEVELS, KIND)
        tl.store(solvers + entries[:, None] * CHUNK + column, inverse * strength[None, :], mask=stored)


@triton.jit(do_not_specialize=["count"])
def carry_chunks(
    queries: Pointer, keys: Pointer, solvers: Pointer, readers: Pointer, decays: Pointer, count: Scalar, v: Pointer,
    v_stride: constexpr, states: Pointer, page_stride: constexpr, table: Pointer, table_stride: Scalar, sizes: Pointer,
    rows: Pointer, offsets: Pointer,
    HEADS: constexpr, KEY_DIM: constexpr, VALUE_DIM: constexpr, WIDTH: constexpr, ROWS: constexpr, CHUNK: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """Everything is transposed, so that each product's left side is a result that is still in registers."""
    let_next_start(PDL)
    KIND: tl.constexpr = keys.dtype.element_ty
    head, values = tl.program_id(1), (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    index, dims = tl.arange(0, CHUNK), tl.arange(0, WIDTH)[None, :]
    places, exists = values * KEY_DIM + dims, values < VALUE_DIM if VALUE_DIM % ROWS else tl.full([ROWS, 1], 1, tl.int1)
    wait_for_previous(PDL)
    for sequence in range(tl.load(sizes + 1) + tl.program_id(2), tl.load(sizes), tl.num_programs(2)):
        page = tl.load(table + tl.load(rows + sequence) * table_stride).to(tl.int64)
        own = states + page * page_stride + head * VALUE_DIM * KEY_DIM
        state, end = tl.load(own + places, mask=exists & (dims < KEY_DIM), other=0), tl.load(offsets + sequence + 1)
        for first in range(tl.load(offsets + sequence), end, CHUNK):
            origin, live = tl.cast(first, tl.int64), first + index < end
            entry = head.to(tl.int64) * count + origin
            vectors, matrices = index[:, None] * WIDTH + dims, index[:, None] * CHUNK + index[None, :]
            key = tl.load(keys + entry * WIDTH + vectors, mask=live[:, None], other=0)
            query = tl.load(queries + entry * WIDTH + vectors, mask=live[:, None], other=0)
            solver = tl.load(solvers + entry * CHUNK + matrices, mask=live[:, None], other=0)
            reader = tl.load(readers + entry * CHUNK + matrices, mask=live[:, None], other=0)
            decay = tl.load(decays + entry + index, mask=live, other=0)[None, :]
            last = tl.load(decays + entry + tl.minimum(CHUNK, end - first) - 1)
            results = v + origin * v_stride + head * VALUE_DIM + (index[None, :] * v_stride + values)
            wanted = live[None, :] & exists
            value = tl.load(results, mask=wanted, other=0)

            narrow = state.to(KIND)
            errors = value.to(tl.float32) - tl.dot(narrow, tl.trans(key), input_precision="ieee") * tl.exp(decay)
            updates = tl.dot(errors.to(KIND), tl.trans(solver), input_precision="ieee")
            out = tl.dot(narrow, tl.trans(query), input_precision="ieee")
            tl.store(results, tl.dot(updates.to(KIND), tl.trans(reader), out, input_precision="ieee"), mask=wanted)
            updates *= tl.exp(last - decay)
            state = tl.dot(updates.to(KIND), key, state * tl.exp(last), input_precision="ieee")
        tl.store(own + places, state, mask=exists & (dims < KEY_DIM))
