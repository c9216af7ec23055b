"""Tile sizes, measured on Hopper in bfloat16 and shrunk where the type or the card needs it."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from plait.config.memory import PAGE
from plait.ops.cuda.card import Card, ceil_div, power_of_two

FEW_ROWS = 64  # above this, cuBLAS, or with FP8 weights inputs in FP8 too
GATED_ROWS = 128  # of inputs, in a tile of the gated product
SPARE_TILES = 8  # programs beyond the full tiles; with more short prompts than this, some take two turns
EXPANDED_FROM = 80  # queries for each latent; with fewer, the absorbed form is faster
_USUAL_NODES = 5  # of a verify row
_LARGE_SHARED = 200 << 10

Packing = int | Literal["narrow", "float32"]  # the weights' bits, unless the inputs are FP8 or float32


@dataclass(frozen=True)
class Tile:
    rows: int  # of weights, or queries
    depth: int  # inputs, or keys, in one pass of the loop
    warps: int
    stages: int = 1
    splits: int = 1  # programs that share the loop
    registers: int | None = None  # a thread's, where fewer let another program onto the processor


_GATED = (Tile(32, 128, warps=8, stages=4), Tile(64, 64, warps=8, stages=6), Tile(128, 64, warps=8, stages=4))
_NARROW = (  # with the rows of inputs in one program
    (Tile(32, 256, warps=4, stages=8), 64),
    (Tile(64, 256, warps=4, stages=6), 64),
    (Tile(64, 256, warps=4, stages=4), 128),
    (Tile(128, 128, warps=8, stages=5), 128),
    (Tile(256, 128, warps=8, stages=3), 128),
)


@cache
def one_row(outputs: int, inputs: int, gated: bool) -> Tile:
    if inputs <= 1024:
        return Tile(rows=2 if gated else 4, depth=min(power_of_two(inputs), 512), warps=2)
    if inputs < 2048 and outputs > 4096:  # short passes leave no lanes idle
        return Tile(rows=1, depth=512, warps=4) if gated else Tile(rows=4, depth=512, warps=2)
    if 1024 < outputs < 2048 and not gated:
        return Tile(rows=1, depth=2048, warps=4) if inputs > 4096 else Tile(rows=2, depth=2048, warps=8)
    return Tile(rows=2, depth=2048, warps=4 if 1024 < outputs <= 4096 and not gated else 8)


@cache
def few_rows(card: Card, rows: int, outputs: int, inputs: int, gated: bool, item_bytes: int) -> Tile:
    """Hopper's fast products need 64 rows of weights, even where that leaves processors idle."""
    programs, splits, large = ceil_div(outputs, 64), 1, card.shared_bytes > _LARGE_SHARED
    while not gated and splits < 8 and 2 * splits * programs <= card.processors and inputs >= 1024 * max(splits, 2):
        splits *= 2
    if large and rows <= 32 and not gated and programs <= card.processors:  # so large that no two share a processor
        return Tile(64, 512 // item_bytes, warps=4, stages=3, splits=splits)
    stages = 4 if large and (rows <= 16 or programs <= 4 * card.processors) else 3
    return Tile(64, (256 if large or not gated else 128) // item_bytes, warps=4, stages=stages, splits=splits)


def gated(card: Card, rows: int, outputs: int, inputs: int, item_bytes: int) -> Tile | None:
    """None where cuBLAS and a separate gate are faster, or rows are not aligned for Hopper's copy engine."""
    if card.generation != 9 or item_bytes != 2 or outputs % 8 or inputs % 8:
        return None
    if rows > 2 * GATED_ROWS:
        return _GATED[-1] if rows >= 512 and rows * outputs >= 2 * card.processors * 128 * 128 else None
    for tile in _GATED:  # the narrowest that gives no processor a second turn
        programs = ceil_div(rows, GATED_ROWS) * ceil_div(outputs, tile.rows)
        if programs <= card.processors:
            return tile if programs >= 0.7 * card.processors else None
    busy = programs / (ceil_div(programs, card.processors) * card.processors)
    return _GATED[-1] if rows > 192 and busy >= 0.8 else None


@cache
def packed_row(lines: int, chunks: int, bits: int, routed: bool) -> Tile:
    """`depth` counts chunks of 16 bytes, one for each thread. More rows share the work on the inputs."""
    if routed or chunks < 128:
        return Tile(4, 32, warps=1)
    if bits == 8:
        return Tile(8 if lines > 4096 else 4, 128, warps=4)
    if chunks <= 256 and lines <= 4096:
        return Tile(8, 128, warps=4)
    return Tile(8 if chunks <= 256 else 4, 64, warps=2)


@cache
def packed_rows(card: Card, rows: int, lines: int, inputs: int, kind: Packing) -> tuple[Tile, int]:
    """Also the rows in one program. Each waits for its own products, so a processor needs several programs."""
    block, resident = min(max(rows, 16), 128), 2
    busy = ceil_div(lines, 128) * ceil_div(rows, block) > card.processors
    if kind == "float32" or card.shared_bytes < _LARGE_SHARED:
        tile, block = packed_experts(card, rows // 2, kind)
    elif kind == "narrow":
        tile = Tile(128, 128, warps=4, stages=3) if busy else Tile(64, 128, warps=4, stages=4)
    elif rows > 64:
        tile, resident = Tile(128, 128, warps=8, stages=2 if busy else 4), 1
    elif kind == 4:
        tile, resident = Tile(64, 256, *((2, 4) if block == 16 else (4, 3))), {16: 4, 32: 3, 64: 2}[block]
    elif block == 64:
        tile = Tile(128, 128, warps=8, stages=3) if busy else Tile(64, 128, warps=4, stages=4)
    else:
        tile = Tile(64, 256, warps=4, stages=4 if block == 16 else 3)
    programs, splits = ceil_div(lines, tile.rows) * ceil_div(rows, block), 1
    while splits < 8 and 2 * splits * programs <= resident * card.processors and inputs >= 4 * splits * tile.depth:
        splits *= 2
    return replace(tile, splits=splits), block


@cache
def packed_experts(card: Card, usual: int, kind: Packing) -> tuple[Tile, int]:
    """As `grouped`."""
    if kind == "float32":
        return Tile(32, 128, warps=4), 16
    if (pairs := min(max(power_of_two(2 * usual), 16), 64)) > 16:
        return Tile(128, 128, warps=4, stages=3 if card.shared_bytes > _LARGE_SHARED else 2), pairs
    return Tile(64, 256, warps=4, stages=3) if kind == 4 else Tile(64, 128, warps=4, stages=4), pairs


def narrow(card: Card, rows: int, outputs: int, gated: bool) -> tuple[Tile, int] | None:
    """For FP8 through Hopper's copy engine: the smallest tile that gives no processor a second turn."""
    if card.generation != 9 or outputs % 8:
        return None
    for tile, block in _NARROW:
        if ceil_div(rows, block) * ceil_div(outputs << gated, tile.rows) <= card.processors:
            break
    return replace(tile, rows=tile.rows >> gated, stages=max(tile.stages, 4 * gated)), block


@cache
def decode(card: Card, programs: int, group: int, head_dim: int, item_bytes: int, fp8: bool = False) -> Tile:
    """For `programs` pairs of a token and a KV head. Page numbers take up stages: five buffer the keys twice."""
    rows, keys = max(power_of_two(group), 16), _keys_that_fit(card, head_dim, item_bytes)
    splits = min(max(card.processors // programs, 1), 32 if head_dim > 128 else 16)
    warps = 8 if head_dim > 256 else 4
    if head_dim > 128 and splits >= 16:  # small passes, so that a short context still reaches many processors
        return Tile(rows, min(keys, 32), warps, 3, splits)
    # With more programs, those of one processor cover each other's waits.
    few = programs <= (4 if head_dim <= 128 else 2) * card.processors
    twice = few and 5 * keys * power_of_two(head_dim) * item_bytes < card.shared_bytes
    if item_bytes == 2 and head_dim <= 128 and programs > (2 if fp8 else 6) * card.processors:
        return Tile(rows, min(keys, 64), 2, 5 if head_dim <= 64 or fp8 else 3)
    return Tile(rows, keys, warps, 5 if twice else 3, splits)


@cache
def lone_decode(card: Card, kv_heads: int, group: int, head_dim: int, item_bytes: int, window: int | None) -> Tile:
    """Many small programs, since those with much shared memory slow the one-row products around them."""
    tile, width = decode(card, kv_heads, group, head_dim, item_bytes), power_of_two(head_dim)
    if item_bytes != 2:
        return tile
    keys = min(64 if width <= 64 or (width == 128 and kv_heads <= 2) else 32, tile.depth)
    warps, splits = min(max(tile.rows * width // 1024, 2), 8), min(ceil_div(4 * card.processors, kv_heads), 64)
    one_pass = window is not None and window + PAGE <= keys * splits
    return Tile(tile.rows, keys, warps, 1 if one_pass else 3, splits)


@cache
def merge(parts: int, width: int) -> Tile:
    """`rows` are one head's parts, and `depth` their columns in one program, whose warp adds them without a barrier."""
    rows = power_of_two(parts)
    return Tile(rows, min(power_of_two(width), 2048 // rows), warps=1)


@cache
def verify(card: Card, tokens: int, kv_heads: int, group: int, head_dim: int, item_bytes: int) -> tuple[Tile, int]:
    """Also the programs for each KV head, by a guess at the rows' lengths. If they are too few, some take two turns."""
    sequences, rows = max(tokens // _USUAL_NODES, 1), max(power_of_two(group), 16)
    if item_bytes == 2 and head_dim <= 128 and sequences * kv_heads >= 64:  # wider heads would spill
        rows = max(rows, min(power_of_two(group * _USUAL_NODES), 32))
    programs = max(sequences * ceil_div(min(tokens, _USUAL_NODES), rows // group), ceil_div(tokens, rows // group))
    tile = replace(decode(card, programs * kv_heads, group, head_dim, item_bytes), rows=rows)
    if head_dim <= 128:
        return tile, programs
    if programs * kv_heads <= 24:
        return Tile(rows, min(tile.depth, 32), 8, 3, tile.splits), programs
    return Tile(rows, min(tile.depth, 32), 4, 3, max(2 * card.processors // (programs * kv_heads), 1)), programs


@cache
def prefill(card: Card, tokens: int, head_dim: int, item_bytes: int, fp8: bool) -> Tile:
    """`splits` is the number of passes over the keys, each for 256 columns of the result at most."""
    keys, passes = _keys_that_fit(card, head_dim, item_bytes), max(power_of_two(head_dim) // 256, 1)
    fast = card.shared_bytes > _LARGE_SHARED and item_bytes == 2 and 32 < head_dim <= 512
    if fast and tokens > 2048 and head_dim <= 128:  # one program's products run during the other's softmax
        if fp8:  # widening the keys needs more registers
            return Tile(128, 64, warps=4, stages=3)
        return Tile(128, 64, warps=8, stages=2 if head_dim > 64 else 3, registers=128)
    if fast and (tokens > 2048 or head_dim > 256):
        return Tile(128, keys, warps=8, stages=3, splits=passes)
    if fast and head_dim > 128:
        return Tile(64, 32, warps=4, stages=3)
    return Tile(min(keys, 64), min(keys, 64), warps=4, stages=3, splits=passes)


@cache
def within(card: Card, head_dim: int, item_bytes: int) -> Tile:
    keys = min(_keys_that_fit(card, head_dim, item_bytes), 64)
    return Tile(keys, keys, warps=4, stages=2)


def pair_by_pair(tokens: int, chosen: int, choices: int) -> bool:
    """Whether so few tokens share an expert that grouping them would cost more than it saves."""
    return tokens <= (2 if 8 * chosen <= choices else 1)


@cache
def pair_up(inputs: int) -> Tile:
    return Tile(rows=2, depth=min(power_of_two(inputs), 1024), warps=4)


@cache
def pair_down(slots: int, inputs: int) -> Tile:
    return Tile(rows=2, depth=min(power_of_two(inputs), max(2048 // power_of_two(slots), 256)), warps=8)


@cache
def grouped(card: Card, usual: int, item_bytes: int) -> tuple[Tile, int]:
    """Also the pairs in one program, where an expert has `usual` of them on average."""
    if item_bytes == 4:
        return Tile(32, 32, warps=4, stages=2), 16 if usual <= 16 else 32
    large = card.shared_bytes > _LARGE_SHARED
    pairs = min(max(power_of_two(2 * usual), 16), 128 if large else 64)
    if pairs == 128:
        return Tile(128, 64, warps=8, stages=3), pairs
    return Tile(64, 128 if large and pairs == 16 else 64, warps=4, stages=4 if large and pairs > 16 else 3), pairs


@cache
def per_head(tokens: int, inputs: int, item_bytes: int) -> tuple[Tile, int]:
    """Also the tokens in one program."""
    depth = max(power_of_two(inputs), 16)
    if item_bytes == 4:
        return Tile(32, min(depth, 32), warps=4), 16
    if tokens <= 16:
        return Tile(max(min(8192 // depth, 64), 16), depth, warps=4), 16
    return Tile(64, min(depth, 128), warps=4), min(power_of_two(tokens), 64)


@cache
def absorbed(card: Card, tokens: int, heads: int, item_bytes: int) -> Tile:
    """`rows` are heads. A processor's shared memory holds one program of 32 keys, or two of 16."""
    fast = card.shared_bytes > _LARGE_SHARED and item_bytes == 2
    rows = (64 if heads > 32 and tokens > 4 else 32) if fast else 8
    programs = tokens * ceil_div(heads, rows)
    splits = min(max(card.processors // programs, 1), 64)
    if not fast:
        return Tile(rows, 16, warps=4, splits=splits)
    return Tile(rows, 16 if rows == 32 and programs > card.processors else 32, rows // 8, stages=5, splits=splits)


@cache
def expanded(card: Card, item_bytes: int) -> tuple[Tile, Tile]:
    """For making keys and values from latents, where `rows` are keys; and for attending to them."""
    if card.shared_bytes > _LARGE_SHARED and item_bytes == 2:
        return Tile(128, 64, warps=8, stages=3), Tile(128, 64, warps=8, stages=3)
    return Tile(32, 32, warps=4, stages=2), Tile(64 // item_bytes * 2, 64 // item_bytes, warps=4, stages=2)


@cache
def delta_step(card: Card, heads: int) -> Tile:
    """Rows of the state in one program, for this many heads in the step. One warp sums them without a barrier."""
    return Tile(4 if heads < card.processors else 8, 1, warps=1)


@cache
def delta_rows(card: Card, heads: int) -> Tile:
    """The same for rows of several tokens, where each program also repeats the work on q and k for every token."""
    return Tile(4 if heads < card.processors else 16, 1, warps=1)


@cache
def delta_chunks(item_bytes: int) -> Tile:
    """Rows of the state in one program, and tokens in a chunk. Longer chunks spill registers and gain nothing."""
    return Tile(32, 16, warps=4, stages=2) if item_bytes == 4 else Tile(64, 32, warps=4, stages=2)


def _keys_that_fit(card: Card, head_dim: int, item_bytes: int) -> int:
    tile_bytes = 32 << 10 if card.shared_bytes > 160 << 10 else 16 << 10
    # float32 products run on the plain cores, where large tiles spill and take minutes to compile.
    return max(16, min(tile_bytes // (power_of_two(head_dim) * item_bytes), 128 if item_bytes == 2 else 32))
