"""An embedding that is the mean of the token's own and of projections of hashed n-grams that end in it."""

from functools import partial

import torch
from torch import Tensor

from plait.config.states import GramShape
from plait.layers.kit import Kit
from plait.layers.vocabulary import LOUD, Embedding
from plait.layers.weights import Weight
from plait.ops.types import Grams
from plait.state.context import StepContext


def hash_factors(shape: GramShape, vocabulary: int) -> list[list[int]]:
    """Reduced here, since the fourth power of a vocabulary no longer fits 64 bits."""
    return [
        [pow(vocabulary, back, height) if back < order else 0 for back in range(max(shape.orders))]
        for height, order in zip(shape.heights, shape.orders, strict=True)
    ]


class NgramEmbedding:
    """Ranks take whole tables."""

    def __init__(self, kit: Kit, name: str, shape: GramShape, words: Embedding) -> None:
        hidden, count = kit.spec.hidden_size, len(shape.heights)
        self._ops, self._reduce, self._words = kit.ops, kit.reduce, words
        [own], width = Weight(name, (count,), 0).share(kit.ranks), hidden // count
        rows = partial(Weight, deviation=LOUD * count, lookup=True)
        stored = [rows(f"{name}.embedders.{at}.weight", (height, width)) for at, height in enumerate(shape.heights)]
        projections = [Weight(f"{name}.post_projs.{at}.weight", (hidden, width)) for at in range(count)]
        for weights in (stored, projections):
            for weight in weights[: own.start] + weights[own.stop :]:
                kit.pass_over(weight)
        tables = tuple(map(kit.table, stored[own]))
        self._projection = kit.pack(kit.load(projections[own]).view(-1, hidden, width).transpose(0, 1).flatten(1))
        numbers = (
            [table.data_ptr() for table in tables],
            shape.heights[own],
            hash_factors(shape, kit.spec.vocab_size)[own],
        )
        addresses, heights, factors = (torch.tensor(part, dtype=torch.int64, device=kit.device) for part in numbers)
        self._grams = Grams(tables, addresses, heights, factors, shape.eos, kit.dtype, 1 / (count + 1))

    def __call__(self, context: StepContext) -> Tensor:
        ops, batch = self._ops, context.batch
        word = self._words.part(batch.ids, self._grams.scale)
        found = ops.ngrams(batch, context.table, self._grams)
        return self._reduce(ops.linear(found, self._projection, residual=word))
