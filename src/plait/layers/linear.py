"""Projections into a block, split by outputs, and out of it, split by inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from plait.layers.kit import Kit
from plait.layers.splits import Cut, SideBySide, can_cut_inputs, cut_of
from plait.layers.weights import Weight
from plait.ops.types import Activation, Norm


def projection(kit: Kit, name: str, outputs: int, unit: int = 1, order: bytes | None = None) -> Weight:
    """A matrix that reads the hidden state."""
    return Weight(f"{name}.weight", (outputs, kit.spec.hidden_size), 0, unit, order=order)


class Expand:
    """Several projections of the same normed input, as one product, or as one for each format that they come in."""

    def __init__(
        self,
        kit: Kit,
        weights: Sequence[Weight],
        norm: Norm | None,
        *,
        bias: bool = False,
        gate: Activation | None = None,
    ) -> None:
        self._ops, self._norm, self._gate = kit.ops, norm, gate
        self.widths = kit.heights(weights)  # of each projection's part of the result
        runs, self._products = [list(run) for _, run in groupby(weights, lambda w: kit.format_of(w.name))], []
        for run in runs:
            matrix = kit.matrix(run, "block", gated=gate is not None and len(runs) == 1)
            biases = [replace(w, name=w.name.removesuffix("weight") + "bias", shape=w.shape[:1]) for w in run]
            self._products.append((matrix, kit.load(biases) if bias else None))

    def __call__(self, x: Tensor) -> Tensor:
        ops = self._ops
        if len(self._products) == 1:
            return ops.linear(x, *self._products[0], norm=self._norm, gate=self._gate)
        parts = [ops.linear(x, matrix, bias, norm=self._norm) for matrix, bias in self._products]
        return ops.activate(parts[0], self._gate, parts[1]) if self._gate else ops.pause(side_by_side, *parts)


def side_by_side(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1)


@dataclass(frozen=True)
class Around:
    """What surrounds a block: (x + after(block(before(x)))) * scale."""

    before: Norm | None
    after: Norm | None = None
    scale: Tensor | None = None  # [1]; only with `after`


class Contract:
    """A projection back to the hidden state, added to the residual, which it uses up.

    A quantized one that cannot be cut where its inputs are is split by outputs, at the cost of gathering the inputs.
    """

    def __init__(self, kit: Kit, name: str, inputs: int, around: Around, cut: Cut, *, bias: bool = False) -> None:
        self._ops, self._reduce, self._leads, self._around = kit.ops, kit.reduce, kit.ranks.index == 0, around
        self._hidden = hidden = kit.spec.hidden_size
        weight = Weight(f"{name}.weight", (hidden, inputs), 1, cut.unit, order=cut.order)
        self._all_inputs = None if can_cut_inputs(kit, weight) else SideBySide(kit, weight)
        if self._all_inputs:
            weight = Weight(weight.name, weight.shape, 0, cut_of(kit, hidden).unit)
        self._weight, self._outputs = kit.matrix([weight], "block"), weight.share(kit.ranks)[0]
        biases = Weight(f"{name}.bias", (hidden,), 0 if self._all_inputs else None, weight.unit)
        self._bias = kit.load([biases]) if bias else None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        after = self._around.after
        total = self._reduce(self.part(x, None if after else residual))
        return self._ops.norm(total, after, residual=residual, scale=self._around.scale) if after else total

    def part(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """This rank's term of the sum, which the bias and the residual enter once."""
        ops, residual = self._ops, residual if self._leads else None
        if self._all_inputs is None:
            return ops.linear(x, self._weight, self._bias if self._leads else None, residual=residual)
        part: Tensor = ops.pause(self._placed, ops.linear(self._all_inputs(x), self._weight, self._bias), residual)
        return part

    def _placed(self, outputs: Tensor, residual: Tensor | None) -> Tensor:
        part = outputs.new_zeros(len(outputs), self._hidden) if residual is None else residual
        part[:, self._outputs] += outputs
        return part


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
