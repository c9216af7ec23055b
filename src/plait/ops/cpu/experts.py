"""A mixture of experts. Tokens are sorted by expert, so that each chosen expert's weights are read once."""

import torch
from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.linear import plain, product
from plait.ops.cpu.rowwise import rms_norm
from plait.ops.cpu.tape import new
from plait.ops.types import Mixture


def experts(kernels: Kernels, x: Tensor, rows: Tensor, mixture: Mixture, residual: Tensor | None) -> Tensor:
    router, routing, (tokens, width) = mixture.router, mixture.router.routing, x.shape
    u = x if mixture.norm is None else rms_norm(kernels, x, mixture.norm)
    logits = plain(kernels, u if router.norm is None else x, router.weight, router.bias, router.norm, torch.float32)

    pairs, block_rows = tokens * routing.slots, kernels.constant("block_rows")
    most_blocks = min(pairs, routing.experts + routing.shared + pairs // block_rows)
    ids, order, ranks = (new(torch.int32, pairs) for _ in range(3))
    weights, blocks = new(torch.float32, pairs), new(torch.int32, most_blocks, 3)
    rules = (
        *(routing.experts, routing.choices, routing.chosen, routing.shared, routing.shared_gate, routing.sigmoid),
        *(routing.groups, routing.kept_groups, routing.group_best, routing.renormalize),
    )
    scoring = structs.rows(logits), router.preferences, router.scales
    job = rules, tokens, rows, scoring, ids, weights, order, ranks, blocks, most_blocks, block_rows
    kernels("route", tokens, job)
    kernels("sort_pairs", 1, job)

    first, second = (mixture.gate_up, mixture.gate_up_bias, x.dtype), (mixture.down, mixture.down_bias, x.dtype)
    inner = product(kernels, u, *first, gate=mixture.gate, sources=order, blocks=blocks)
    results, out = product(kernels, inner, *second, blocks=blocks), new(x.dtype, tokens, width)
    ends = tuple(map(structs.rows, (results, residual, out)))
    kernels("combine", tokens, structs.rows(u), width, routing.slots, ranks, weights, ends)
    return out
