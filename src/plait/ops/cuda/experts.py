"""A mixture of experts: which kernels a step needs, and their arguments."""

from typing import Any

import torch
from torch import Tensor

from plait.ops.cuda import tiles
from plait.ops.cuda.card import card, ceil_div, power_of_two
from plait.ops.cuda.expert_products import combine, grouped, pair_down, pair_up
from plait.ops.cuda.linear import product
from plait.ops.cuda.route import choose
from plait.ops.cuda.rowwise import rms_norm
from plait.ops.types import Clamp, Mixture, Router

_COMBINED = 512  # columns in one program


def experts(x: Tensor, rows: Tensor, mixture: Mixture, residual: Tensor | None) -> Tensor:
    """While few tokens are likely to share an expert, each reads its own. Otherwise they are grouped by expert."""
    router, routing, gpu = mixture.router, mixture.router.routing, card(x.device)
    (tokens, hidden), (count, _, width), slots = x.shape, mixture.down.shape, routing.slots
    counts = members = None
    if not tiles.pair_by_pair(tokens, routing.chosen, routing.choices):
        counts, members = rows.new_zeros(power_of_two(count)), rows.new_empty(count, tokens)
    u, norm = x, mixture.norm
    if norm and (tokens > 1 or routing.identities):
        u, norm = rms_norm(x, norm), None
    logits = product(x if router.norm else u, router.weight, router.bias, router.norm or norm, torch.float32)
    ids, weights = route(logits, rows, router, counts, members)

    inner, out = x.new_empty(tokens * slots, width), torch.empty_like(x)
    up, down = (u, mixture.gate_up, mixture.gate_up_bias, inner), (inner, mixture.down, mixture.down_bias)
    mixing = (ids, weights, u if routing.identities else None, residual, out)
    widening = {"SLOTS": slots, "OUTPUTS": width, "INPUTS": hidden, **_gating(mixture.gate), **gpu.launch}
    summing = {"SLOTS": slots, "WIDTH": power_of_two(slots), "OUTPUTS": hidden, **gpu.launch}
    if counts is None:
        tile = tiles.pair_up(hidden)
        pair_up[(ceil_div(width, tile.rows), len(inner))](
            *up, ids, norm.weight if norm else None, norm.eps if norm else 0.0, **widening, **_sizes(tile)
        )
        tile = tiles.pair_down(slots, width)
        pair_down[(ceil_div(hidden, tile.rows), tokens)](*down, *mixing, INPUTS=width, **summing, **_sizes(tile))
        return out

    results = x.new_empty(len(inner), hidden)
    narrowing = {"SLOTS": 1, "OUTPUTS": hidden, "INPUTS": width, **_gating(None), **gpu.launch}
    tile, block = tiles.grouped(gpu, ceil_div(tokens * routing.chosen, routing.choices), x.element_size())
    most = min(len(inner), (len(inner) + count * (block - 1)) // block)
    for tensors, options in ((up, widening), ((*down, results), narrowing)):
        grouped[(ceil_div(options["OUTPUTS"], tile.rows), most)](
            *tensors, counts, members, tokens, EXPERTS=len(counts), ROWS=block, **options, **_sizes(tile)
        )
    combine[(tokens, ceil_div(hidden, _COMBINED))](results, *mixing, TILE=_COMBINED, num_warps=2, **summing)
    return out


def route(
    logits: Tensor, rows: Tensor, router: Router, counts: Tensor | None = None, members: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, routing = len(logits), router.routing
    ids, weights = rows.new_empty(tokens, routing.slots), logits.new_empty(tokens, routing.slots)
    choose[(tokens,)](
        logits, router.preferences, router.scales, rows, ids, weights, counts, members, tokens,
        EXPERTS=routing.experts, CHOICES=routing.choices, CHOSEN=routing.chosen, SIGMOID=routing.sigmoid,
        RENORMALIZE=routing.renormalize, GROUPS=routing.groups, KEPT=routing.kept_groups, BEST=routing.group_best,
        SHARED=routing.shared, GATED=int(routing.shared_gate), WIDTH=power_of_two(routing.choices),
        GROUP_WIDTH=power_of_two(routing.groups), num_warps=1, **card(logits.device).launch,
    )  # fmt: skip
    return ids, weights


def _gating(gate: str | Clamp | None) -> dict[str, Any]:
    if isinstance(gate, Clamp):
        return {"GATE": "clamped", "LIMIT": gate.limit, "SLOPE": gate.slope}
    return {"GATE": gate, "LIMIT": None, "SLOPE": None}


def _sizes(tile: tiles.Tile) -> dict[str, int]:
    return {"TILE": tile.rows, "DEPTH": tile.depth, "num_warps": tile.warps, "num_stages": tile.stages}
