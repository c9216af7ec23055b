"""BERT's encoder: each token sees its whole text, and nothing is kept from one step to the next."""

from collections.abc import Sequence

from torch import Tensor

from plait.config.activation import activation_of
from plait.config.pooling import Dense
from plait.config.rope import reserved_positions
from plait.layers.head import Head
from plait.layers.kit import Kit
from plait.layers.linear import Around, Contract, Expand, projection
from plait.layers.splits import Cut, cut_of
from plait.layers.vocabulary import Embedding
from plait.layers.weights import Weight
from plait.ops.types import LayerNorm
from plait.state.context import StepContext


class Encoder:
    # The pooler of a model that is no classifier, the heads that it was trained with, and buffers of old releases.
    unused_tensors = r"(pooler|cls|lm_head|vocab_\w+)\..*|embeddings\.(position|token_type)_ids"

    def __init__(self, kit: Kit, classifier: Sequence[Dense]) -> None:
        fields, width = kit.spec.fields, kit.spec.hidden_size

        def table(name: str, rows: int) -> Tensor:
            return kit.load([Weight(f"embeddings.{name}_embeddings.weight", (rows, width))])

        self._ops, self._words = kit.ops, Embedding(kit, "embeddings.word_embeddings", width)
        self._positions = table("position", fields.size("max_position_embeddings"))[reserved_positions(fields) :]
        types = fields.count("type_vocab_size")
        self._types = table("token_type", types) if types else None
        self._norm = _layer_norm(kit, "embeddings")
        self._layers = [_Layer(kit, f"encoder.layer.{layer}") for layer in range(len(kit.spec.kinds))]
        self.head = Head(kit, classifier)

    def embed(self, context: StepContext) -> Tensor:
        return self._words(context.batch.ids)

    def forward(self, x: Tensor, context: StepContext) -> tuple[Tensor, ...]:
        x = self._ops.situate(x, context.batch, context.table, self._positions, self._types)
        x = self._ops.layer_norm(x, self._norm)
        for layer in self._layers[:-1]:
            x = layer.finish(x, layer.attend(x, context))
        return x, self._layers[-1].attend(x, context)

    def finish(self, carried: tuple[Tensor, ...], context: StepContext) -> Tensor:
        return self._layers[-1].finish(*carried)

    def logits(self, hidden: Tensor) -> Tensor:
        raise TypeError("An encoder has no output layer.")


class _Layer:
    def __init__(self, kit: Kit, name: str) -> None:
        spec, plain = kit.spec, Around(None)
        self._ops, self._activation, self._dim = kit.ops, activation_of(spec.fields), spec.hidden_size // spec.heads
        parts = (f"{name}.attention.self.{part}" for part in ("query", "key", "value"))
        self._qkv = Expand(kit, [projection(kit, part, spec.hidden_size, self._dim) for part in parts], None, bias=True)
        self._out = Contract(kit, f"{name}.attention.output.dense", spec.hidden_size, plain, Cut(self._dim), bias=True)
        inner = spec.fields.size("intermediate_size", "hidden_dim")
        cut = cut_of(kit, inner, f"{name}.output.dense.weight")
        up = projection(kit, f"{name}.intermediate.dense", inner, cut.unit, cut.order)
        self._up = Expand(kit, [up], None, bias=True)
        self._down = Contract(kit, f"{name}.output.dense", inner, plain, cut, bias=True)
        self._norms = _layer_norm(kit, f"{name}.attention.output"), _layer_norm(kit, f"{name}.output")

    def attend(self, x: Tensor, context: StepContext) -> Tensor:
        return self._ops.attend_within(self._qkv(x).view(len(x), 3, -1, self._dim), context.batch)

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        ops = self._ops
        x = ops.layer_norm(self._out(mixed, x), self._norms[0])
        return ops.layer_norm(self._down(ops.activate(self._up(x), self._activation), x), self._norms[1])


def _layer_norm(kit: Kit, name: str) -> LayerNorm:
    weight, bias = (
        kit.load([Weight(f"{name}.LayerNorm.{part}", (kit.spec.hidden_size,), neutral=neutral)])
        for part, neutral in (("weight", 1), ("bias", 0))
    )
    return LayerNorm(weight, bias, kit.spec.fields.positive("layer_norm_eps"))
