"""Per-layer inputs: each token brings a short vector for every layer, which a third block there takes in."""

import torch
from torch import Tensor

from plait.config.activation import activation_of
from plait.layers.decoder import Block
from plait.layers.kit import Kit, Norms
from plait.layers.vocabulary import Embedding
from plait.layers.weights import Weight
from plait.ops.types import Norm
from plait.protocol.errors import ConfigError
from plait.state.context import StepContext


class PerLayerInputs:
    """(norm(projection(x) / sqrt(hidden)) + table[id] * sqrt(width)) / sqrt(2), as [tokens, layers * width]."""

    def __init__(self, kit: Kit, norms: Norms, width: int) -> None:
        spec = kit.spec
        hidden, total = spec.hidden_size, len(spec.layers) * width
        if (rows := spec.fields.size("vocab_size_per_layer_input", default=spec.vocab_size)) != spec.vocab_size:
            raise ConfigError(
                f"{spec.fields.origin} has per-layer inputs for {rows} tokens and a vocabulary of {spec.vocab_size}; "
                "resize both tables alike."
            )
        self._ops = kit.ops
        self._table = Embedding(kit, "model.embed_tokens_per_layer", total, width**0.5)
        self._projection = kit.matrix([Weight("model.per_layer_model_projection.weight", (total, hidden))])
        # Dividing a norm's input is the same as raising its eps.
        self._norm = Norm(norms("model.per_layer_projection_norm", width).weight, norms.eps * hidden)
        self._scale = torch.full((1,), 0.5**0.5, dtype=torch.float32, device=kit.device)

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        projected = self._ops.linear(x, self._projection)
        return self._ops.norm(projected, self._norm, residual=self._table(ids), scale=self._scale)


class PerLayerBlock:
    """(y + norm(projection(activation(gate(y)) * this layer's input))) * scale, where y = mlp(x).

    Every rank has all of it but the MLP.
    """

    def __init__(self, kit: Kit, layer: int, norms: Norms, width: int, scale: Tensor, mlp: Block) -> None:
        name, hidden = f"model.layers.{layer}", kit.spec.hidden_size
        self._ops, self._scale, self._mlp = kit.ops, scale, mlp
        self._activation = activation_of(kit.spec.fields)
        self._columns = slice(layer * width, (layer + 1) * width)
        self._gate = kit.matrix([Weight(f"{name}.per_layer_input_gate.weight", (width, hidden))])
        self._projection = kit.matrix([Weight(f"{name}.per_layer_projection.weight", (hidden, width))])
        self._norm = norms(f"{name}.post_per_layer_input_norm")

    def __call__(self, x: Tensor, context: StepContext, inputs: Tensor) -> Tensor:
        ops, y = self._ops, self._mlp(x, context)
        gated = ops.activate(ops.linear(y, self._gate), self._activation, inputs[:, self._columns])
        return ops.norm(ops.linear(gated, self._projection), self._norm, residual=y, scale=self._scale)
