"""Projections into a block, split by outputs, and out of it, split by inputs."""

from collections.abc import Mapping

from torch import Tensor

from plait.layers.kit import Kit, Weight
from plait.ops.types import Norm


class Expand:
    """Several projections of the same normed input, as one product."""

    def __init__(
        self, kit: Kit, outputs: Mapping[str, int], norm: Norm, *, bias: bool, unit: int = 1, gated: bool = False
    ) -> None:
        self._linear, self._norm, self._gated = kit.ops.linear, norm, gated
        inputs = len(norm.weight)
        self._weight = kit.matrix([Weight(f"{name}.weight", (size, inputs), 0, unit) for name, size in outputs.items()])
        biases = [Weight(f"{name}.bias", (size,), 0, unit) for name, size in outputs.items()]
        self._bias = kit.load(biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self._weight, self._bias, norm=self._norm, gated=self._gated)


class Contract:
    """A projection that is added to the residual, which it uses up."""

    def __init__(self, kit: Kit, name: str, inputs: int, outputs: int, *, bias: bool, unit: int = 1) -> None:
        self._linear, self._ranks = kit.ops.linear, kit.ranks
        self._weight = kit.matrix([Weight(f"{name}.weight", (outputs, inputs), 1, unit)])
        self._bias = kit.load([Weight(f"{name}.bias", (outputs,))]) if bias else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._ranks.index == 0:  # the bias and the residual must enter the sum once
            return self._ranks.reduce(self._linear(x, self._weight, self._bias, residual=residual))
        return self._ranks.reduce(self._linear(x, self._weight))
