"""Reading a step's inputs from the token table, and writing its result back."""

import torch
from torch import Tensor

from plait.ops.types import Batch, Layout, Shape, Table


def prepare(layout: Layout, table: Table, shape: Shape) -> Batch:
    sequences, decodes, decode_tokens = layout.sizes.tolist()
    offsets, rows = layout.offsets[: sequences + 1], layout.rows[:sequences]
    owners = torch.repeat_interleave(offsets.diff())  # [tokens]
    starts = torch.cat([table.lengths[rows[:decodes]] - 1, layout.starts[decodes:sequences]])[owners]
    rows = rows[owners]
    nodes = torch.arange(len(owners), dtype=torch.int32, device=rows.device) - offsets[owners]
    slots = starts + nodes

    depths, ancestors = nodes.clone(), torch.ones(shape.tokens, dtype=torch.int64, device=rows.device)
    node = nodes[:decode_tokens]
    depths[:decode_tokens] = 0
    while node.any():
        depths[:decode_tokens] += node > 0
        ancestors[:decode_tokens] |= 1 << node.long()
        node = torch.where(node > 0, table.parents[rows[:decode_tokens], node], 0)

    fields = rows.new_zeros(5, shape.tokens)
    fields[:, : len(owners)] = torch.stack([table.tokens[rows, slots], rows, starts + depths, slots, starts])
    return Batch(shape, layout, fields[0], fields[1:3], fields[3], fields[4], ancestors)


def commit(tokens: Tensor, places: Tensor, table: Table) -> None:
    """Makes each sampled token the last of its row."""
    rows, positions = places
    table.tokens[rows, positions + 1] = tokens
    table.lengths[rows] = positions + 2
