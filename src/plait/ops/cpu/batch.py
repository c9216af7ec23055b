"""Reading a step's inputs from the token table, and writing its results back."""

import torch
from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.tape import new
from plait.ops.types import Batch, Layout, Paths, Shape, Table


def prepare(kernels: Kernels, layout: Layout, table: Table, shape: Shape) -> Batch:
    fields = new(torch.int32, 5, shape.tokens)
    batch = Batch(shape, layout, fields[0], fields[1:3], fields[3], fields[4], new(torch.int64, shape.tokens))
    kernels("prepare", 1, structs.batch(batch), structs.table(table))
    return batch


def catch_up(kernels: Kernels, layout: Layout, table: Table) -> tuple[Layout, Tensor]:
    room = len(layout.rows)
    *own, last = new(torch.int32, 4 * room + 4).split_with_sizes([3, room, room, room + 1, room])
    kernels("catch_up", 1, structs.layout(layout), room, structs.table(table), *own, last)
    return Layout(*own), last


def commit(kernels: Kernels, tokens: Tensor, places: Tensor, table: Table) -> None:
    kernels("commit", 1, tokens, len(tokens), structs.places(places), structs.table(table))


def look_up(kernels: Kernels, rows: Tensor, table: Table, count: int, matches: range) -> None:
    kernels("look_up", len(rows), rows, structs.table(table), count, matches[0], matches[-1])


def accept(kernels: Kernels, sampled: Tensor, places: Tensor, spans: Tensor, table: Table, nodes: int) -> Paths:
    cells = new(torch.int32, len(spans) - 1, Paths.FIELDS + 2 * nodes)
    samples = sampled, structs.places(places), spans
    kernels("accept", len(cells), samples, structs.table(table), nodes, structs.grid(cells))
    return Paths(cells)
