"""A mixture of gated MLPs, routed as the model's `Routing` says."""

from dataclasses import replace

import torch
from torch import Tensor

from plait.config.routing import Routing
from plait.layers.kit import Kit
from plait.layers.weights import Weight
from plait.ops.types import Activation, Clamp, Mixture, Norm, Router
from plait.state.context import StepContext

_HALVES = ("gate_proj", "up_proj")

_Part = tuple[str, int, int]  # an MLP's name and width, and where in that an expert begins


def router(
    kit: Kit,
    name: str,
    *,
    bias: bool = False,
    dtype: torch.dtype | None = None,
    preferences: str | None = None,
    shared_gate: str | None = None,
    scales: str | None = None,
) -> Router:
    """The strings name tensors, where the model has them. `name` is that of the logits' projection."""
    routing, hidden = kit.spec.routing, kit.spec.hidden_size
    assert routing

    def each_choice(tensor: str, neutral: float) -> Tensor:
        return kit.load([Weight(tensor, (routing.choices,), neutral=neutral)], torch.float32)

    weights = [Weight(f"{name}.weight", (routing.choices, hidden))]
    if routing.shared_gate:
        weights.append(Weight(f"{shared_gate}.weight", (1, hidden)))
    factors = each_choice(scales, 1) if scales else torch.ones(routing.choices, dtype=torch.float32, device=kit.device)
    if kit.ranks.index:  # an identity expert must enter the sum over ranks once
        factors[routing.experts :] = 0
    return Router(
        routing,
        kit.load(weights, dtype),
        factors.mul_(routing.scale),  # in place, since a meta tensor's product imports torch's compiler
        each_choice(f"{name}.bias", 0) if bias else None,
        each_choice(f"{preferences or name}.e_score_correction_bias", 0) if routing.preferences else None,
    )


class Experts:
    """Ranks split every expert along its width."""

    def __init__(
        self,
        kit: Kit,
        name: str,
        router: Router,
        norm: Norm | None,
        gate: Activation | Clamp,
        *,
        shared: str | None = None,
        bias: bool = False,
    ) -> None:
        self._ops, self._reduce, self._leads = kit.ops, kit.reduce, kit.ranks.index == 0
        routing = router.routing
        mlps: list[_Part] = [(f"{name}.{expert}", routing.width, 0) for expert in range(routing.experts)]
        stacks = [(router, mlps)]
        if routing.shared and not _can_stack(kit, f"{name}.0", f"{shared}", routing):
            routed, alone = _apart(router)
            stacks = [(routed, mlps), (alone, [(f"{shared}", routing.shared_width, 0)])]
        else:
            mlps += [(f"{shared}", routing.shared_width, part * routing.width) for part in range(routing.shared)]
        self._mixtures = [_mixture(kit, *stack, norm, gate, bias) for stack in stacks]

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        return self.onto(x, x, context)

    def onto(self, x: Tensor, residual: Tensor | None, context: StepContext) -> Tensor:
        first, *others = self._mixtures
        total = self._ops.experts(x, context.batch.places[0], first, residual if self._leads else None)
        for mixture in others:
            total = self._ops.experts(x, context.batch.places[0], mixture, total)
        return self._reduce(total)


def _apart(router: Router) -> tuple[Router, Router]:
    """For the routed experts, and for the shared MLP as a lone expert: a softmax gives its only choice all weight."""
    routing = router.routing
    routed, lone = replace(routing, shared_width=0, shared_gate=False), Routing(1, routing.shared_width, 1)
    return (
        replace(router, routing=routed, weight=router.weight[: routing.choices]),
        Router(replace(lone, sigmoid=routing.shared_gate), router.weight[-1:], router.scales.new_ones(1)),
    )


def _can_stack(kit: Kit, routed: str, shared: str, routing: Routing) -> bool:
    """Whether the shared MLP can be cut into more experts like the routed ones."""
    for part in (*_HALVES, "down_proj"):
        if (form := kit.format_of(f"{shared}.{part}.weight")) != kit.format_of(f"{routed}.{part}.weight"):
            return False
        uneven = routing.shared_width % routing.width
        if form and kit.source.formats is not None and (form.order or uneven or routing.width % (form.group or 1)):
            return False
    return True


def _mixture(
    kit: Kit, router: Router, mlps: list[_Part], norm: Norm | None, gate: Activation | Clamp, bias: bool
) -> Mixture:
    each, hidden = router.routing.width, kit.spec.hidden_size
    [width] = kit.heights([Weight("", (each,), 0)])
    gate_up: list[Weight | int] = []
    down = []
    for mlp, whole, first in mlps:
        rows = Weight("", (whole, hidden), 0, section=range(first, min(first + each, whole)))
        [own] = kit.heights([rows])  # a shared MLP's last part may be narrower
        for part in _HALVES:
            gate_up += [replace(rows, name=f"{mlp}.{part}.weight"), width - own]
        down.append(replace(rows, name=f"{mlp}.down_proj.weight", shape=(hidden, whole), split=1))
    first_half = kit.matrix(gate_up, "block", gated=True, stack=len(mlps))
    mixture = Mixture(router, first_half, kit.matrix(down, "block", stack=len(mlps)), gate, norm)
    if not bias:
        return mixture
    biases = [Weight(f"{mlp}.{part}.bias", (whole,), 0) for mlp, whole, _ in mlps for part in _HALVES]
    last = kit.load([Weight(f"{mlp}.down_proj.bias", (hidden,)) for mlp, _, _ in mlps]).view(len(mlps), -1)
    once = last if kit.ranks.index == 0 else None
    return replace(mixture, gate_up_bias=kit.load(biases).view(len(mlps), -1), down_bias=once)
