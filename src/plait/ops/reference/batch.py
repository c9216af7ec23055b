"""Reading a step's inputs from the token table, and writing its result back.

`catch_up` and `slots_before` read no device value on the host, so any back end can use them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from plait.ops.types import Batch, Layout, Shape, Table


def prepare(layout: Layout, table: Table, shape: Shape) -> Batch:
    sequences, decodes, _ = layout.sizes.tolist()
    offsets = layout.offsets[: sequences + 1]
    owners = torch.repeat_interleave(offsets.diff())  # [tokens]
    rows, starts = layout.rows[owners], layout.starts[owners]
    slots = starts + torch.arange(len(owners), dtype=torch.int32, device=rows.device) - offsets[owners]
    positions, ancestors = slots.clone(), torch.ones(shape.tokens, dtype=torch.int64, device=rows.device)

    # In decode rows, all three have counted from the root so far.
    own = slice(int(offsets[decodes]))
    roots, start = table.lengths[rows[own]] - 1, starts[own].clamp_(max=1)
    node, position = slots[own].clamp(min=0), positions[own].clamp_(max=0)
    ancestors[own] = (1 << (position - start + 1).long()) - 1
    while node.any():
        position += node > 0
        ancestors[own] |= (node > 0) << (node - start).long()
        node = torch.where(node > 0, table.parents[rows[own], node], 0)
    for field in (starts, slots, positions):
        field[own] += roots

    ids = table.tokens[rows, slots]
    if shape.frozen:
        positions = slots = starts = roots - 1
        ancestors.fill_(1)
    fields = rows.new_zeros(5, shape.tokens)
    fields[:, : len(owners)] = torch.stack([ids, rows, positions, slots, starts])
    return Batch(shape, layout, fields[0], fields[1:3], fields[3], fields[4], ancestors)


def catch_up(layout: Layout, table: Table) -> tuple[Layout, Tensor]:
    """For a layout of decode rows, one of the tokens that the drafter lacks; and the last of each row among them.

    Those tokens then count as followed.
    """
    live = torch.arange(len(layout.rows), device=layout.rows.device) < layout.sizes[1]
    rows = layout.rows * live
    lengths = table.lengths[rows]
    counts = (lengths - table.followed[rows]) * live
    table.followed[rows] = lengths
    ends = counts.cumsum(0, dtype=torch.int32)
    return Layout(torch.cat([layout.sizes[:2], ends[-1:]]), rows, 1 - counts, pad(ends, (1, 0))), (ends - 1) * live


def slots_before(rows: Tensor, slots: Tensor, table: Table) -> Tensor:
    """Where the token before each is, which for a draft is its parent. Negative if there is none."""
    roots = table.lengths[rows] - 1
    return torch.where(slots > roots, roots + table.parents[rows, (slots - roots).clamp(min=0)], slots - 1)


def commit(tokens: Tensor, places: Tensor, table: Table) -> None:
    """Makes each sampled token the last of its row."""
    rows, positions = places
    table.tokens[rows, positions + 1] = tokens
    table.lengths[rows] = positions + 2
