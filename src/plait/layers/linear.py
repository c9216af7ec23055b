"""Projections into a block, split by outputs, and out of it, split by inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from plait.layers.kit import Kit, Weight
from plait.ops.types import Activation, Norm


def projection(kit: Kit, name: str, outputs: int, unit: int = 1) -> Weight:
    """A matrix that reads the hidden state."""
    return Weight(f"{name}.weight", (outputs, kit.spec.hidden_size), 0, unit)


class Expand:
    """Several projections of the same normed input, as one product."""

    def __init__(
        self,
        kit: Kit,
        weights: Sequence[Weight],
        norm: Norm | None,
        *,
        bias: bool = False,
        gate: Activation | None = None,
        arrange: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`arrange` puts the weights' rows in another order."""
        self._linear, self._norm, self._gate = kit.ops.linear, norm, gate
        self.widths = kit.heights(weights)  # of each projection's part of the result
        if arrange and kit.device.type != "meta":  # where it could import torch's compiler
            self._weight = kit.pack(arrange(kit.load(weights)), kit.bits)
        else:
            self._weight = kit.matrix(weights, kit.bits, gated=gate is not None)
        biases = [replace(w, name=w.name.removesuffix("weight") + "bias", shape=w.shape[:1]) for w in weights]
        self._bias = kit.load(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self._weight, self._bias, norm=self._norm, gate=self._gate)


@dataclass(frozen=True)
class Around:
    """What surrounds a block: (x + after(block(before(x)))) * scale."""

    before: Norm | None
    after: Norm | None = None
    scale: Tensor | None = None  # [1]; only with `after`


class Contract:
    """A projection back to the hidden state, added to the residual, which it uses up."""

    def __init__(self, kit: Kit, name: str, inputs: int, around: Around, *, bias: bool = False, unit: int = 1) -> None:
        self._ops, self._reduce, self._leads, self._around = kit.ops, kit.reduce, kit.ranks.index == 0, around
        self._weight = kit.matrix([Weight(f"{name}.weight", (kit.spec.hidden_size, inputs), 1, unit)], kit.bits)
        self._bias = kit.load([Weight(f"{name}.bias", (kit.spec.hidden_size,))]) if bias else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        after = self._around.after
        if self._leads:  # the bias and the residual must enter the sum once
            part = self._ops.linear(x, self._weight, self._bias, residual=None if after else residual)
        else:
            part = self._ops.linear(x, self._weight)
        total = self._reduce(part)
        return self._ops.norm(total, after, residual=residual, scale=self._around.scale) if after else total


class Join:
    """A drafter's projection of a token's embedding and a hidden state, side by side. Every rank has all of it."""

    def __init__(
        self, kit: Kit, name: str, width: int, token_norm: Norm | None = None, hidden_norm: Norm | None = None
    ) -> None:
        self._linear, self._token_norm, self._hidden_norm = kit.ops.linear, token_norm, hidden_norm
        halves = kit.load([Weight(f"{name}.weight", (kit.spec.hidden_size, 2 * width))]).chunk(2, dim=1)
        self._from_token, self._from_hidden = (kit.pack(half.contiguous()) for half in halves)

    def __call__(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        x = self._linear(embedded, self._from_token, norm=self._token_norm)
        return self._linear(hidden, self._from_hidden, norm=self._hidden_norm, residual=x)
