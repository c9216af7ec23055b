"""The gated delta rule for decode rows of several tokens, and folding an accepted path into the states.

A program keeps some rows of one head's state in registers and takes the tokens in turn. Where a token does not follow
the one before, as in a tree, it starts again from the stored state and replays that token's ancestors from the log.
"""

import triton
import triton.language as tl
from triton.language import constexpr

from plait.ops.cuda.card import FUSE, Block, Pointer, Scalar, ceil_div, let_next_start, power_of_two, wait_for_previous
from plait.ops.cuda.delta_chunks import gates, unit
from plait.ops.cuda.drafts import read_path
from plait.ops.types import Paths, States

_FOLDED_ROWS, _FOLDED_CHANNELS = 32, 512


def fold(states: States, tails: States, paths: Paths) -> None:
    assert states.log is not None and tails.log is not None
    _, layers, heads, value_dim, key_dim = states.buffer.shape
    tail, channels = tails.buffer.shape[2:]
    common = (paths.cells, paths.cells.stride(0), states.table, states.table.stride(0))
    _fold_states[(ceil_div(value_dim, _FOLDED_ROWS) * heads, layers, len(paths.cells))](
        *common, states.buffer, *states.buffer.stride()[:2], states.log, *states.log.stride()[:4],
        KEY_DIM=key_dim, VALUE_DIM=value_dim, WIDTH=power_of_two(key_dim), ROWS=_FOLDED_ROWS, **FUSE,
    )  # fmt: skip
    _fold_tails[(ceil_div(channels, _FOLDED_CHANNELS), layers, len(paths.cells))](
        *common, tails.buffer, *tails.buffer.stride()[:2], tails.log, *tails.log.stride()[:2],
        CHANNELS=channels, TAIL=tail, ROWS=power_of_two(tail), BLOCK=_FOLDED_CHANNELS, **FUSE,
    )  # fmt: skip


@triton.jit
def _replayed(
    state: Block, record: Pointer, values: Block, dims: Block, KEY_DIM: constexpr, VALUE_DIM: constexpr
) -> Block:
    key = tl.load(record + dims, mask=dims < KEY_DIM, other=0)
    update = tl.load(record + KEY_DIM + values, mask=values < VALUE_DIM, other=0)
    return state * tl.load(record + KEY_DIM + VALUE_DIM) + update * key


@triton.jit
def _inputs(
    q: Pointer, k: Pointer, stride: constexpr, a: Pointer, b: Pointer, gate_stride: constexpr, v: Block,
    v_stride: constexpr, token: Scalar, dims: Block, values: Block,
    KEY_DIM: constexpr, VALUE_DIM: constexpr,
) -> tuple[Block, Block, Block, Scalar, Scalar]:  # fmt: skip
    token = tl.cast(token, tl.int64)
    query = tl.load(q + token * stride + dims, mask=dims < KEY_DIM, other=0)
    key = tl.load(k + token * stride + dims, mask=dims < KEY_DIM, other=0)
    value = tl.load(v + token * v_stride + values, mask=values < VALUE_DIM, other=0)
    return query, key, value, tl.load(a + token * gate_stride), tl.load(b + token * gate_stride)


@triton.jit
def delta_rows(
    q: Pointer, k: Pointer, stride: constexpr, a: Pointer, b: Pointer, gate_stride: constexpr, log_rate: Pointer,
    bias: Pointer, group: constexpr, v: Pointer, v_stride: constexpr, states: Pointer, page_stride: constexpr,
    table: Pointer, table_stride: Scalar, log: Pointer, log_stride: constexpr, record: constexpr, sizes: Pointer,
    rows: Pointer, offsets: Pointer, slots: Pointer, starts: Pointer, ancestors: Pointer,
    HEADS: constexpr, KEY_DIM: constexpr, VALUE_DIM: constexpr, WIDTH: constexpr, ROWS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Without a log the tokens are certain, and the state is stored."""
    let_next_start(PDL)
    head, sequences = tl.program_id(1), tl.load(sizes + 1)
    values, dims = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    places, inside = (head * VALUE_DIM + values) * KEY_DIM + dims, (values < VALUE_DIM) & (dims < KEY_DIM)
    rate, shift = tl.load(log_rate + head), tl.load(bias + head)
    q, k, a, b, v = q + head // group * KEY_DIM, k + head // group * KEY_DIM, a + head, b + head, v + head * VALUE_DIM
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        row, first, end = tl.load(rows + sequence), tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
        stored = states + tl.load(table + row * table_stride).to(tl.int64) * page_stride + places
        state = tl.load(stored, mask=inside, other=0)
        if log is not None:
            records = log + row.to(tl.int64) * log_stride + head * record
            base, held = tl.load(slots + first) - tl.load(starts + first) - first, tl.zeros([], tl.int64)
            # What a program replays it must have written itself. A chain is not replayed, so one writer is enough.
            chain = tl.load(ancestors + end - 1) + 1 == tl.full([], 1, tl.int64) << (base + end)
            written = tl.where(chain & (tl.program_id(0) > 0), 0, KEY_DIM)
        wait_for_previous(PDL)
        coming = _inputs(q, k, stride, a, b, gate_stride, v, v_stride, first, dims, values, KEY_DIM, VALUE_DIM)
        for token in range(first, end):
            query, key, value, forgetting, strength = coming
            following = tl.minimum(token + 1, end - 1)
            coming = _inputs(q, k, stride, a, b, gate_stride, v, v_stride, following, dims, values, KEY_DIM, VALUE_DIM)
            if log is not None:
                node, seen = base + token, tl.load(ancestors + token)
                if seen ^ (tl.full([], 1, tl.int64) << node) != held:
                    tl.debug_barrier()
                    state = tl.load(stored, mask=inside, other=0)
                    for earlier in range(node):
                        if seen >> earlier & 1:
                            state = _replayed(
                                state, records + earlier * HEADS * record, values, dims, KEY_DIM, VALUE_DIM
                            )
                held = seen
            decay, strength = gates(forgetting, strength, rate, shift)
            query, key, decay = unit(query) * KEY_DIM**-0.5, unit(key), tl.exp(decay)
            state *= decay
            update = (value.to(tl.float32) - tl.sum(state * key, 1)[:, None]) * strength
            state += update * key
            results = v + tl.cast(token, tl.int64) * v_stride + values
            tl.store(results, tl.sum(state * query, 1)[:, None], mask=values < VALUE_DIM)
            if log is not None:
                own = records + node * HEADS * record
                tl.store(own + dims, key, mask=dims < written)
                tl.store(own + KEY_DIM + values, update, mask=values < VALUE_DIM)
                tl.store(own + KEY_DIM + VALUE_DIM, decay, mask=written > 0)
        if log is None:
            tl.store(stored, state, mask=inside)
    wait_for_previous(PDL)


@triton.jit
def _fold_states(
    cells: Pointer, cells_stride: Scalar, table: Pointer, table_stride: Scalar, states: Pointer, page_stride: constexpr,
    layer_stride: constexpr, log: Pointer, log_stride: constexpr, log_layer_stride: constexpr, node_stride: constexpr,
    record: constexpr,
    KEY_DIM: constexpr, VALUE_DIM: constexpr, WIDTH: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    row, _, length, path = read_path(cells, cells_stride, tl.program_id(2))
    head, layer = tl.program_id(0) // TILES, tl.program_id(1).to(tl.int64)
    values, dims = (tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    stored = states + tl.load(table + row * table_stride).to(tl.int64) * page_stride + layer * layer_stride
    stored += (head * VALUE_DIM + values) * KEY_DIM + dims
    records = log + row.to(tl.int64) * log_stride + layer * log_layer_stride + head * record
    inside = (values < VALUE_DIM) & (dims < KEY_DIM)
    state = tl.load(stored, mask=inside, other=0)
    for depth in range(length):
        state = _replayed(state, records + tl.load(path + depth) * node_stride, values, dims, KEY_DIM, VALUE_DIM)
    tl.store(stored, state, mask=inside)


@triton.jit
def _fold_tails(
    cells: Pointer, cells_stride: Scalar, table: Pointer, table_stride: Scalar, tails: Pointer, page_stride: constexpr,
    layer_stride: constexpr, log: Pointer, log_stride: constexpr, log_layer_stride: constexpr,
    CHANNELS: constexpr, TAIL: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, _, length, path = read_path(cells, cells_stride, tl.program_id(2))
    layer, index = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS)[:, None]
    channels = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside, old = (index < TAIL) & (channels < CHANNELS), index + length < TAIL
    tail = tails + tl.load(table + row * table_stride).to(tl.int64) * page_stride + layer * layer_stride + channels
    nodes = tl.load(path + length - TAIL + index, mask=(index < TAIL) & ~old, other=0)
    inputs = log + row.to(tl.int64) * log_stride + layer * log_layer_stride + nodes * CHANNELS + channels
    kept = tl.load(tl.where(old, tail + (index + length) * CHANNELS, inputs), mask=inside)
    tl.debug_barrier()
    tl.store(tail + index * CHANNELS, kept, mask=inside)
