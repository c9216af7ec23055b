"""A mixture of experts."""

import torch
from torch import Tensor
from torch.nn import functional

from plait.ops.reference.linear import linear
from plait.ops.reference.rowwise import activate, rms_norm
from plait.ops.types import Clamp, Mixture, Router


def experts(x: Tensor, rows: Tensor, mixture: Mixture, residual: Tensor | None) -> Tensor:
    """The weighted sum of each token's experts on norm(x), plus `residual`.

    `rows` is `Batch.places[0]`: a back end need not compute anything for padding.
    """
    router = mixture.router
    u = x if mixture.norm is None else rms_norm(x, mixture.norm)
    ids, weights = route(u if router.norm is None else rms_norm(x, router.norm), router)
    total = u * (weights * (ids < 0)).sum(1, keepdim=True)
    ordered, pairs = ids.flatten().sort()
    used, counts = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(used.tolist(), pairs.split(counts.tolist()), strict=True):
        if expert >= 0:
            tokens = own // ids.shape[1]
            total.index_add_(0, tokens, _expert(u[tokens], mixture, expert) * weights.flatten()[own, None])
    return (total if residual is None else total.add_(residual)).to(x.dtype)


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts, with -1 for the identity, and their weights in float32. Of equals, the first is best."""
    routing = router.routing
    logits = functional.linear(x.float(), router.weight.float(), None if router.bias is None else router.bias.float())
    logits, gate = logits[:, : routing.choices], logits[:, -1:]
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    merits = scores if router.preferences is None else scores + router.preferences
    if routing.kept_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        dropped = _ranked(grouped.topk(routing.group_best).values.sum(2))[:, routing.kept_groups :]
        merits = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    best = _ranked(merits)[:, : routing.chosen]
    weights = scores.gather(1, best)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    shared = torch.arange(routing.shared, device=x.device).expand(len(x), -1)
    shared_weight = gate.sigmoid() if routing.shared_gate else torch.ones_like(gate)
    return (
        torch.cat([torch.where(best < routing.experts, best, -1), routing.experts + shared], dim=1),
        torch.cat([weights * router.scales[best], shared_weight.expand_as(shared)], dim=1),
    )


def _ranked(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def _expert(u: Tensor, mixture: Mixture, expert: int) -> Tensor:
    first, second = (None if bias is None else bias[expert] for bias in (mixture.gate_up_bias, mixture.down_bias))
    gate, up = linear(u, mixture.gate_up[expert], first).chunk(2, dim=1)
    if isinstance(mixture.gate, Clamp):
        limit, slope = mixture.gate.limit, mixture.gate.slope
        gate = gate.clamp(max=limit)
        inner = gate * (slope * gate).sigmoid() * (1 + up.clamp(-limit, limit))
    else:
        inner = activate(gate, mixture.gate, up)
    return linear(inner, mixture.down[expert], second)
