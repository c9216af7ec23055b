"""Between token ids and hidden states."""

from dataclasses import replace

import torch
from torch import Tensor

from plait.layers.kit import Kit
from plait.layers.splits import SideBySide, cut_of
from plait.layers.weights import Weight
from plait.protocol.errors import ConfigError

HEAD = "lm_head.weight"
# The deviation of random embeddings before experts. Among quieter ones, random attention makes all of a prompt's
# hidden states alike, so that they choose the same few experts and a benchmark reads too little.
LOUD = 4.0


class Embedding:
    def __init__(
        self, kit: Kit, name: str, width: int, scale: float = 1.0, twin: str | None = None, head: bool = False
    ) -> None:
        """If it is also the `head`, it is kept once, in the form that a product reads. Ranks split its rows."""
        self._gather, self._reduce = kit.ops.gather, kit.reduce
        self._own_ids, self._own_rows = kit.together(self._localized), kit.together(self._masked)
        self._scale = torch.tensor(scale, dtype=kit.dtype).item()  # models were trained with it rounded
        weight = replace(_by_token(kit, f"{name}.weight", width), twin=twin)
        self._held = weight.share(kit.ranks)[0]
        weight = replace(weight, deviation=LOUD / scale) if kit.spec.routing and not twin else weight
        form = kit.format_of(weight.name, "head")  # rows cannot be looked up where the columns have an order
        self.table = kit.matrix([weight], "head") if head and not (form and form.order) else kit.load([weight])

    def __call__(self, ids: Tensor) -> Tensor:
        return self._reduce(self.part(ids, self._scale))

    def part(self, ids: Tensor, scale: float) -> Tensor:
        """With zeros for the rows that other ranks hold."""
        own = self._own_ids(ids)
        return self._own_rows(self._gather(self.table, own, scale), own, ids)

    def _localized(self, ids: Tensor) -> Tensor:
        return ids.sub(self._held.start).clamp_(0, self._held.stop - self._held.start - 1)

    def _masked(self, rows: Tensor, own: Tensor, ids: Tensor) -> Tensor:
        return rows.masked_fill_((own + self._held.start != ids)[:, None], 0)


def _by_token(kit: Kit, name: str, width: int) -> Weight:
    return Weight(name, (kit.spec.vocab_size, width), 0, cut_of(kit, kit.spec.vocab_size).unit)


class Vocabulary:
    """The embedding and the output layer. Unless `always_tied`, a tied model's stored output layer is heeded.

    A model that does not generate loads none.
    """

    def __init__(self, kit: Kit, *, scale: float = 1.0, cap: float | None = None, always_tied: bool = False) -> None:
        spec, tied = kit.spec, kit.spec.fields.flag("tie_word_embeddings")
        self._ops, self._cap = kit.ops, cap
        twin = HEAD if tied and not always_tied and spec.task == "generate" else None
        self.embed = Embedding(
            kit, "model.embed_tokens", spec.hidden_size, scale, twin, tied and spec.task == "generate"
        )
        head = _by_token(kit, HEAD, spec.hidden_size)
        self._all_logits = SideBySide(kit, head)
        self._head = self.embed.table if tied or spec.task != "generate" else kit.matrix([head], "head")

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._ops.linear(hidden, self._head)
        return self._all_logits(logits if self._cap is None else self._ops.cap(logits, self._cap))


class ClusteredHead:
    """An output layer that scores only the tokens of the clusters whose centroids score best."""

    def __init__(self, kit: Kit, name: str, head: Weight) -> None:
        fields, (vocabulary, width) = kit.spec.fields, head.shape
        clusters = fields.size("num_centroids", default=2048, most=1 << 14)
        self._ops, self._chosen = kit.ops, fields.size("centroid_intermediate_top_k", default=32)
        if vocabulary % clusters or self._chosen > clusters:
            raise ConfigError(
                f"'num_centroids' in {fields.origin} is {clusters}; it must divide the vocabulary of {vocabulary}, "
                f"and be at least the {self._chosen} of 'centroid_intermediate_top_k'."
            )
        self._centroids = kit.matrix([Weight(f"{name}.centroids.weight", (clusters, width))])
        self._head = kit.load([head])
        order = kit.load([Weight(f"{name}.token_ordering", (vocabulary,), ordering=True)], torch.int32)
        if not order.is_meta and order.sort().values.tolist() != list(range(vocabulary)):
            raise ConfigError(f"{name}.token_ordering does not hold each token once; download the checkpoint again.")
        self._members = order.view(clusters, -1)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.clustered(x, self._ops.linear(x, self._centroids), self._head, self._members, self._chosen)
