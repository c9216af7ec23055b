"""Tile sizes, measured on an H100 in bfloat16 and shrunk where the type or the card needs it."""

from dataclasses import dataclass
from functools import cache

from plait.ops.cuda.card import Card, ceil_div, power_of_two

FEW_ROWS = 64  # above this, cuBLAS
MOST_SPLITS = 16  # of one sequence's keys


@dataclass(frozen=True)
class Tile:
    rows: int  # of weights, or queries
    depth: int  # inputs, or keys, in one pass of the loop
    warps: int
    stages: int = 1
    splits: int = 1  # programs that share the loop


@cache
def one_row(outputs: int, inputs: int, gated: bool) -> Tile:
    return Tile(rows=2 if gated or outputs <= 4096 else 4, depth=min(power_of_two(inputs), 2048), warps=4)


@cache
def few_rows(card: Card, rows: int, outputs: int, inputs: int, gated: bool, item_bytes: int) -> Tile:
    weight_rows, depth = (32 if gated else 64), 256 // item_bytes
    programs = ceil_div(outputs, weight_rows)
    splits = 1
    while not gated and splits < 8 and 2 * splits * programs <= card.processors and inputs >= 4 * splits * depth:
        splits *= 2
    return Tile(weight_rows, depth, warps=4, stages=4 if card.shared_bytes > 200 << 10 else 3, splits=splits)


@cache
def decode(card: Card, programs: int, group: int, head_dim: int, item_bytes: int) -> Tile:
    """For `programs` pairs of a token and a KV head."""
    rows = max(power_of_two(group), 16)
    most_keys = _keys_that_fit(card, head_dim, item_bytes)
    splits = min(max(2 * card.processors // programs, 1), MOST_SPLITS)
    if splits > 1:
        return Tile(rows, min(most_keys, 64), warps=4, stages=3, splits=splits)
    return Tile(rows, min(most_keys, 128), warps=4, stages=3)


@cache
def prefill(card: Card, tokens: int, head_dim: int, item_bytes: int) -> Tile:
    most_keys = _keys_that_fit(card, head_dim, item_bytes)
    return Tile(min(most_keys, 128 if tokens > 512 else 64), min(most_keys, 64), warps=4, stages=2)


def _keys_that_fit(card: Card, head_dim: int, item_bytes: int) -> int:
    tile_bytes = 32 << 10 if card.shared_bytes > 160 << 10 else 16 << 10
    # float32 products run on the plain cores, where large tiles spill and take minutes to compile.
    return max(16, min(tile_bytes // (power_of_two(head_dim) * item_bytes), 128 if item_bytes == 2 else 32))
