"""A mixture of experts: which kernels a step needs, and their arguments."""

import torch
from torch import Tensor

from plait.ops.cuda import tiles
from plait.ops.cuda.card import card, ceil_div, power_of_two
from plait.ops.cuda.expert_products import combine, grouped, pair_down, pair_up
from plait.ops.cuda.linear import product
from plait.ops.cuda.packed import Pairs, packed_product
from plait.ops.cuda.packing import Packed
from plait.ops.cuda.products import gating
from plait.ops.cuda.route import choose
from plait.ops.cuda.rowwise import norming, rms_norm
from plait.ops.types import Activation, Clamp, Matrix, Mixture, Norm, Router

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

    pairs, out = Pairs(ids, counts, members, ceil_div(tokens * routing.chosen, routing.choices)), torch.empty_like(x)
    inner = _product(u, mixture.gate_up, mixture.gate_up_bias, pairs, norm, mixture.gate)
    mixing = (ids, weights, u if routing.identities else None, residual, out)
    summing = {"SLOTS": slots, "WIDTH": power_of_two(slots), "OUTPUTS": hidden, **gpu.launch}
    if counts is None and isinstance(mixture.down, Tensor):
        tile = tiles.pair_down(slots, width)
        pair_down[(ceil_div(hidden, tile.rows), tokens)](
            inner, mixture.down, mixture.down_bias, *mixing, INPUTS=width, **summing, **_sizes(tile)
        )
    else:
        results = _product(inner, mixture.down, mixture.down_bias, pairs)
        combine[(tokens, ceil_div(hidden, _COMBINED))](results, *mixing, TILE=_COMBINED, num_warps=2, **summing)
    return out


def _product(
    x: Tensor,
    stack: Matrix,
    bias: Tensor | None,
    pairs: Pairs,
    norm: Norm | None = None,
    gate: Activation | Clamp | None = None,
) -> Tensor:
    if isinstance(stack, Packed):
        return packed_product(x, stack, bias, norm, gate, pairs=pairs)
    gpu, (count, lines, inputs) = card(x.device), stack.shape
    out = x.new_empty(pairs.ids.numel(), outputs := lines // 2 if gate else lines)
    options = {"SLOTS": len(out) // len(x), "OUTPUTS": outputs, "INPUTS": inputs, **gating(gate), **gpu.launch}
    if pairs.counts is None:
        tile = tiles.pair_up(inputs)
        pair_up[(ceil_div(outputs, tile.rows), len(out))](
            x, stack, bias, out, pairs.ids, *norming(norm), **options, **_sizes(tile)
        )
    else:
        tile, block = tiles.grouped(gpu, pairs.usual, x.element_size())
        grouped[(ceil_div(outputs, tile.rows), pairs.most_tiles(count, block))](
            x, stack, bias, out, pairs.counts, pairs.members, len(pairs.ids),
            EXPERTS=len(pairs.counts), ROWS=block, **options, **_sizes(tile),
        )  # fmt: skip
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


def _sizes(tile: tiles.Tile) -> dict[str, int]:
    return {"TILE": tile.rows, "DEPTH": tile.depth, "num_warps": tile.warps, "num_stages": tile.stages}
