"""Finding drafts in a row's own tokens, verifying drafts, and moving the accepted ones' keys into place."""

from itertools import pairwise

import torch
from torch import Tensor

from plait.config.memory import PAGE
from plait.ops.types import Paths, States, Table


def look_up(rows: Tensor, table: Table, count: int, matches: range) -> None:
    """Drafts what followed the longest earlier match of each row's last tokens; of equal matches, the latest.

    Where that runs into the row's end, it repeats. Without a match nothing is offered, and the last token fills in.
    """
    for row, length in zip(rows.tolist(), table.lengths[rows].tolist(), strict=True):
        tokens = table.tokens[row]
        ends, matched = torch.arange(length - 1, device=rows.device), 0
        while matched < matches[-1]:
            inside = ends[ends >= matched]
            if not len(longer := inside[tokens[inside - matched] == tokens[length - 1 - matched]]):
                break
            ends, matched = longer, matched + 1
        first = int(ends[-1]) + 1 if matched in matches else length - 1
        tokens[length : length + count] = tokens[first + torch.arange(count, device=rows.device) % (length - first)]
        table.offered[row] = count if matched in matches else 0


def accept(sampled: Tensor, places: Tensor, spans: Tensor, table: Table, nodes: int) -> Paths:
    """Follows each sequence's drafts from the root while one equals the token that was sampled at its parent.

    Sequence i has the samples from spans[i] to spans[i + 1]. Those along its path become the end of its row.
    """
    cells, tokens = [], sampled.tolist()
    for first, end in pairwise(spans.tolist()):
        row, root = places[:, first].tolist()
        offered = min(end - first - 1, int(table.offered[row]))
        drafts, parents = table.tokens[row, root : root + 1 + offered].tolist(), table.parents[row].tolist()
        path = [0]
        for node in range(1, 1 + offered):
            if parents[node] == path[-1] and drafts[node] == tokens[first + path[-1]]:
                path.append(node)
        kept, rest = [tokens[first + node] for node in path], [0] * (nodes - len(path))
        table.tokens[row, root + 1 : root + 1 + len(kept)] = sampled.new_tensor(kept)
        table.lengths[row] = root + 1 + len(kept)
        cells.append([row, root, len(path), offered, first + path[-1], *path, *rest, *kept, *rest])
    return Paths(sampled.new_tensor(cells))


def move(stack: States, paths: Paths) -> None:
    """Gives each accepted node the slot of its position. `stack` is [pages, layers, planes * heads, PAGE, head_dim]."""
    for row, root, path in paths.listed():
        sources, targets = root + paths.cells.new_tensor([path, range(len(path))])
        moved = stack.buffer[stack.table[row, sources // PAGE], :, :, sources % PAGE]
        stack.buffer[stack.table[row, targets // PAGE], :, :, targets % PAGE] = moved
