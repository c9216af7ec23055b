"""A mixture of gated MLPs, routed as the model's `Routing` says."""

from dataclasses import replace

import torch
from torch import Tensor

from plait.config.activation import activation_of
from plait.config.routing import Routing
from plait.layers.kit import Kit
from plait.layers.splits import can_cut_inputs, cut_of
from plait.layers.weights import Weight
from plait.ops.types import Activation, Clamp, Mixture, Norm, Router
from plait.protocol.errors import ConfigError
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
        *,
        clamp: Clamp | None = None,
        shared: str | None = None,
        bias: bool = False,
    ) -> None:
        self._ops, self._reduce, self._leads = kit.ops, kit.reduce, kit.ranks.index == 0
        routing, gate = router.routing, clamp or activation_of(kit.spec.fields)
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
        return self.onto_part(x, residual if self._leads else None, context)

    def onto_part(self, x: Tensor, part: Tensor | None, context: StepContext) -> Tensor:
        """`part` is this rank's term of what the result is added to."""
        first, *others = self._mixtures
        total = self._ops.experts(x, context.batch.places[0], first, part)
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
    if (uneven := routing.shared_width % routing.width) and kit.ranks.count > 1:
        return False
    for part in (*_HALVES, "down_proj"):
        if (form := kit.format_of(f"{shared}.{part}.weight")) != kit.format_of(f"{routed}.{part}.weight"):
            return False
        if form and kit.source.formats is not None and (form.order or uneven or routing.width % (form.group or 1)):
            return False
    return True


def _mixture(
    kit: Kit, router: Router, mlps: list[_Part], norm: Norm | None, gate: Activation | Clamp, bias: bool
) -> Mixture:
    each, hidden = router.routing.width, kit.spec.hidden_size
    gate_up: list[Weight | int] = []
    down, biases = [], []
    for mlp, whole, first in mlps:
        section, cut = range(first, min(first + each, whole)), cut_of(kit, each, last := f"{mlp}.down_proj.weight")
        down.append(columns := Weight(last, (hidden, whole), 1, cut.unit, section, cut.order))
        if cut.unit == 1 and (each < kit.ranks.count or (kit.source.formats and not can_cut_inputs(kit, columns))):
            raise ConfigError(f"{mlp} is {each} wide, too little for {kit.ranks.count} ranks; lower tp_size.")
        for part in _HALVES:
            rows = replace(columns, name=f"{mlp}.{part}.weight", shape=(whole, hidden), split=0)
            gate_up += [rows, each - len(section)]  # a shared MLP's last part may be narrower
            biases.append(replace(rows, name=f"{mlp}.{part}.bias", shape=(whole,)))
    first_half = kit.matrix(gate_up, "block", gated=True, stack=len(mlps))
    mixture = Mixture(router, first_half, kit.matrix(down, "block", stack=len(mlps)), gate, norm)
    if not bias:
        return mixture
    added = kit.load([Weight(f"{mlp}.down_proj.bias", (hidden,)) for mlp, _, _ in mlps]).view(len(mlps), -1)
    once = added if kit.ranks.index == 0 else None
    return replace(mixture, gate_up_bias=kit.load(biases).view(len(mlps), -1), down_bias=once)
