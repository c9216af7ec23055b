"""A mixture of gated MLPs, routed as the model's `Routing` says."""

from dataclasses import replace

import torch
from torch import Tensor

from plait.layers.kit import Kit, Weight
from plait.ops.types import Activation, Clamp, Mixture, Norm, Router
from plait.state.context import StepContext

_HALVES = ("gate_proj", "up_proj")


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
        routing, hidden = router.routing, kit.spec.hidden_size
        self._ops, self._reduce, self._leads = kit.ops, kit.reduce, kit.ranks.index == 0
        mlps = [(f"{name}.{expert}", routing.width, 0) for expert in range(routing.experts)]
        mlps += [(f"{shared}", routing.shared_width, part * routing.width) for part in range(routing.shared)]
        [width] = kit.heights([Weight(name, (routing.width,), 0)])
        gate_up: list[Weight | int] = []
        down = []
        for mlp, whole, first in mlps:
            rows = Weight("", (whole, hidden), 0, section=range(first, min(first + routing.width, whole)))
            [own] = kit.heights([rows])  # a shared MLP's last part may be narrower
            for part in _HALVES:
                gate_up += [replace(rows, name=f"{mlp}.{part}.weight"), width - own]
            down.append(replace(rows, name=f"{mlp}.down_proj.weight", shape=(hidden, whole), split=1))
        first_half = kit.matrix(gate_up, kit.bits, gated=True, stack=len(mlps))
        self._mixture = Mixture(router, first_half, kit.matrix(down, kit.bits, stack=len(mlps)), gate, norm)
        if bias:
            biases = [Weight(f"{mlp}.{part}.bias", (whole,), 0) for mlp, whole, _ in mlps for part in _HALVES]
            last = kit.load([Weight(f"{mlp}.down_proj.bias", (hidden,)) for mlp, _, _ in mlps]).view(len(mlps), -1)
            once = last if kit.ranks.index == 0 else None
            self._mixture = replace(self._mixture, gate_up_bias=kit.load(biases).view(len(mlps), -1), down_bias=once)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        return self.onto(x, x, context)

    def onto(self, x: Tensor, residual: Tensor | None, context: StepContext) -> Tensor:
        once = residual if self._leads else None
        return self._reduce(self._ops.experts(x, context.batch.places[0], self._mixture, once))
