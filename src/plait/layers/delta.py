"""Recurrent blocks around the gated delta rule. They differ in where the convolution's taps come from."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from plait.config.states import DeltaShape
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around, Contract, Expand, projection
from plait.layers.splits import Cut
from plait.layers.weights import Weight, sections
from plait.ops.types import Delta, Norm
from plait.state.context import StepContext


class _Rule:
    """The rule itself, then a norm of each head, a gate and the projection back."""

    def __init__(self, kit: Kit, name: str, layer: int, shape: DeltaShape, norm: Norm, out: Contract) -> None:
        self._ops, self._norm, self._out = kit.ops, norm, out
        [self._place] = kit.memory.places[layer]
        forgetting = (Weight(f"{name}.{part}", (shape.heads,), 0) for part in ("A_log", "dt_bias"))
        self._delta = Delta(*(kit.load([weight], torch.float32) for weight in forgetting))

    def convolve(self, x: Tensor, taps: Tensor, context: StepContext) -> Tensor:
        _, tails = context.views.recurrent[self._place]
        return self._ops.convolve(x, taps, context.batch, tails)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, gate: Tensor, x: Tensor, context: StepContext
    ) -> Tensor:
        states, _ = context.views.recurrent[self._place]
        read = self._ops.delta(q, k, v, a, b, context.batch, states, self._delta)
        return self._out(self._ops.norm(read, self._norm, gate=gate), residual=x)


class GatedDelta:
    """Q, K and V pass through a convolution with fixed taps."""

    def __init__(
        self, kit: Kit, name: str, layer: int, around: Around, shape: DeltaShape, norms: Norms, by_head: bool = False
    ) -> None:
        """If `by_head`, the checkpoint has two projections, whose rows go key head by key head."""
        keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim
        widths = (keys, shape.key_dim), (keys, shape.key_dim), (values, shape.value_dim)

        def qkv(tensor: str, *rest: int) -> list[Weight]:
            return sections(tensor, [Weight(tensor, (width, *rest), 0, unit) for width, unit in widths])

        weights = qkv(f"{name}.in_proj_qkv.weight", kit.spec.hidden_size)
        weights.append(projection(kit, f"{name}.in_proj_z", values, shape.value_dim))
        weights += [projection(kit, f"{name}.in_proj_{part}", shape.heads) for part in "ab"]
        self._widths = kit.heights(weights)
        self._in = _by_head(kit, name, around, shape) if by_head else Expand(kit, weights, around.before)
        taps = kit.load(qkv(f"{name}.conv1d.weight", 1, shape.taps))
        self._taps = taps.permute(1, 2, 0).contiguous()  # [1, taps, channels]
        out = Contract(kit, f"{name}.out_proj", values, around, Cut(shape.value_dim))
        self._rule = _Rule(kit, name, layer, shape, norms(f"{name}.norm", shape.value_dim), out)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        qkv, others = self._widths[:3], self._widths[3:]
        mixed, gate, a, b = self._in(x).split_with_sizes([sum(qkv), *others], dim=1)
        q, k, v = self._rule.convolve(mixed, self._taps, context).split_with_sizes(qkv, dim=1)
        return self._rule(q, k, v, a, b, gate, x, context)


def _by_head(kit: Kit, name: str, around: Around, shape: DeltaShape) -> Expand:
    """Gives q, k, v, the gate, a and b, each for all heads."""
    group, [heads] = shape.heads // shape.key_heads, Weight(name, (shape.key_heads,), 0).share(kit.ranks)

    def parts(tensor: str, *widths: int) -> Iterator[list[Weight]]:
        """For each of the widths that a key head has in the tensor, those rows of this rank's heads."""
        whole = projection(kit, f"{name}.in_proj_{tensor}", shape.key_heads * sum(widths))
        tops = range(0, whole.shape[0], sum(widths))[heads]
        for first, end in pairwise(accumulate(widths, initial=0)):
            yield [replace(whole, unit=end - first, section=range(top + first, top + end)) for top in tops]

    keys, values, (b, a) = shape.key_dim, group * shape.value_dim, parts("ba", group, group)
    return Expand(kit, list(chain(*parts("qkvz", keys, keys, values, values), a, b)), around.before)


class DynamicDelta:
    """Only V is convolved, with taps that a small network makes from each token."""

    def __init__(self, kit: Kit, name: str, layer: int, around: Around, shape: DeltaShape, norms: Norms) -> None:
        self._ops, self._count, seeds = kit.ops, shape.taps, shape.seeds
        keys, generator = shape.key_heads * shape.key_dim, f"{name}.dynamic_conv1d.kernel_generator"
        weights = [projection(kit, f"{name}.{part}_proj", keys, shape.key_dim) for part in "qk"]
        weights.append(replace(projection(kit, f"{generator}.w1", seeds), split=None))  # every channel needs all
        weights += [projection(kit, f"{name}.{part}_proj", shape.channels, shape.value_dim) for part in "vg"]
        weights += [projection(kit, f"{name}.{part}_proj", shape.heads) for part in "ab"]
        self._in = Expand(kit, weights, around.before)

        def tap_by_tap(part: str, *inputs: int) -> Tensor:
            """The checkpoint goes channel by channel."""
            rows = Weight(
                f"{generator}.w2.{part}", (shape.channels * shape.taps, *inputs), 0, shape.value_dim * shape.taps
            )
            return kit.load([rows]).view(-1, shape.taps, *inputs).transpose(0, 1).contiguous().flatten(0, 1)

        self._tap_weight, self._tap_bias = kit.pack(tap_by_tap("weight", seeds)), tap_by_tap("bias")
        out = Contract(kit, f"{name}.o_proj", shape.channels, around, Cut(shape.value_dim))
        self._rule = _Rule(kit, name, layer, shape, norms(f"{name}.o_norm", shape.value_dim), out)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        activated, others = self._in.widths[:3], self._in.widths[3:]
        first, v, gate, a, b = self._in(x).split_with_sizes([sum(activated), *others], dim=1)
        q, k, seeds = self._ops.activate(first, "silu").split_with_sizes(activated, dim=1)
        taps = self._ops.linear(seeds, self._tap_weight, self._tap_bias).view(len(x), self._count, -1)
        return self._rule(q, k, self._rule.convolve(v, taps, context), a, b, gate, x, context)
