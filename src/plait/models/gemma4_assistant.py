"""Gemma 4's assistant: a few narrow layers that attend to the target's cache."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from plait.layers.kit import Kit, Norms
from plait.layers.linear import Join
from plait.layers.vocabulary import HEAD, ClusteredHead
from plait.layers.weights import Weight
from plait.models import gemma4
from plait.protocol.errors import ConfigError
from plait.state.context import StepContext

_EMBEDDING = "model.embed_tokens.weight"  # which serves only as the output layer


class Gemma4Assistant:
    unused_tensors = r"lm_head\.weight|model\.embed_tokens\.weight|masked_embedding\..*|.*\.([kv]_proj|k_norm)\.weight"

    def __init__(self, kit: Kit) -> None:
        spec, fields, norms = kit.spec, kit.spec.fields, Norms.of(kit)
        if fields.count("hidden_size_per_layer_input"):
            raise ConfigError(f"'hidden_size_per_layer_input' in {fields.origin} must be 0 in an assistant.")
        self._ops, wide = kit.ops, fields.size("backbone_hidden_size")
        self._join = Join(kit, "pre_projection", wide)
        self._layers, self._norm = gemma4.layers(kit, norms), norms("model.norm")
        self._to_hidden = kit.matrix([Weight("post_projection.weight", (wide, spec.hidden_size))])
        name, twin = (_EMBEDDING, HEAD) if fields.flag("tie_word_embeddings") else (HEAD, None)
        head = Weight(name, (spec.vocab_size, spec.hidden_size), twin=twin)
        self.logits: Callable[[Tensor], Tensor]
        if fields.flag("use_ordered_embeddings"):
            self.logits = ClusteredHead(kit, "masked_embedding", head)
        else:
            self.logits = partial(kit.ops.linear, weight=kit.matrix([head]))

    def __call__(self, embedded: Tensor, hidden: Tensor, context: StepContext) -> tuple[Tensor, Tensor]:
        ops, x = self._ops, self._join(embedded, hidden)
        for attention, mlp in self._layers:
            x = mlp(attention(x, context), context)
        read = ops.norm(x, self._norm)
        return read, ops.linear(read, self._to_hidden)


build = Gemma4Assistant
