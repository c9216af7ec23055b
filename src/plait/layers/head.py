"""What follows the pooling: a classifier, or an embedding's own projections. It works in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plait.config.pooling import Dense
from plait.layers.kit import Kit
from plait.layers.weights import Weight


class Head:
    def __init__(self, kit: Kit, classifier: Sequence[Dense]) -> None:
        """`classifier` is what the family has if that is the model's task."""
        pooling, self._ops, self._stages = kit.spec.pooling, kit.ops, []
        width = kit.spec.hidden_size * len(pooling.modes)
        for dense in classifier if kit.spec.task == "classify" else pooling.dense:
            weight = kit.load([Weight(f"{dense.name}.weight", (dense.outputs, width))], torch.float32)
            bias = kit.load([Weight(f"{dense.name}.bias", (dense.outputs,))], torch.float32) if dense.bias else None
            self._stages.append((weight, bias, dense.activation))
            width = dense.outputs

    def __call__(self, x: Tensor) -> Tensor:
        for weight, bias, activation in self._stages:
            x = self._ops.linear(x, weight, bias)
            x = self._ops.activate(x, activation) if activation else x
        return x
