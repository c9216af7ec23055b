"""Between token ids and hidden states."""

import torch
from torch import Tensor

from plait.layers.kit import Kit, Weight

HEAD = "lm_head.weight"


class Embedding:
    def __init__(self, kit: Kit, name: str, width: int, scale: float = 1.0, twin: str | None = None) -> None:
        self._gather = kit.ops.gather
        self._scale = torch.tensor(scale, dtype=kit.dtype).item()  # models were trained with it rounded
        self.table = kit.load([Weight(f"{name}.weight", (kit.spec.vocab_size, width), vocabulary=True, twin=twin)])

    def __call__(self, ids: Tensor) -> Tensor:
        return self._gather(self.table, ids, self._scale)


class Vocabulary:
    """The embedding and the output layer. Unless `always_tied`, a tied model's stored output layer is heeded."""

    def __init__(self, kit: Kit, *, scale: float = 1.0, cap: float | None = None, always_tied: bool = False) -> None:
        spec, tied = kit.spec, kit.spec.fields.flag("tie_word_embeddings")
        self._ops, self._cap = kit.ops, cap
        twin = HEAD if tied and not always_tied else None
        self.embed = Embedding(kit, "model.embed_tokens", spec.hidden_size, scale, twin)
        head = Weight(HEAD, (spec.vocab_size, spec.hidden_size), vocabulary=True)
        self._head = self.embed.table if tied else kit.matrix([head])

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._ops.linear(hidden, self._head)
        return logits if self._cap is None else self._ops.cap(logits, self._cap)
