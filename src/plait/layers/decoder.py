"""The decoder that most families share, under the tensor names that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.config.activation import activation_of
from plait.config.pooling import Dense, label_count
from plait.config.states import SharedFrom
from plait.layers.attention import AttentionArgs, rotary_tables
from plait.layers.head import Head
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.mlp import GatedMLP
from plait.layers.vocabulary import Vocabulary
from plait.state.context import StepContext
from plait.state.dry_run import is_dry

Block = Callable[[Tensor, StepContext], Tensor]
Layer = tuple[Block, Callable[..., Tensor]]  # a block that has state, and one that takes each token alone
BuildBlock = Callable[[Kit, str, int, Around], Block]  # from its layer's name and index

UNUSED = r"lm_head\.weight|.*\.rotary_emb\.inv_freq"


class Decoder:
    """`side_input` is made once from the embeddings and their ids, and given to each layer's second block."""

    def __init__(
        self,
        kit: Kit,
        vocabulary: Vocabulary,
        layers: Sequence[Layer],
        norms: Norms,
        unused: str = UNUSED,
        side_input: Callable[[Tensor, Tensor], Tensor] | None = None,
        embed: Callable[[StepContext], Tensor] | None = None,
    ) -> None:
        self.unused_tensors, self.logits = unused, vocabulary.logits
        self._ops, self._norm, self._side_input = kit.ops, norms("model.norm"), side_input
        self.head = Head(kit, [Dense("score", label_count(kit.spec.fields), bias=False)])
        self._embed = embed or (lambda context: vocabulary.embed(context.batch.ids))
        last = max(layer for layer, states in enumerate(kit.spec.layers) if not isinstance(states[0], SharedFrom))
        self._front, self._tail = layers[:last], layers[last + 1 :]
        # A dry run needs one layer of each kind, since the others have the same kernels.
        kinds = [(kit.spec.layers[at], kit.spec.ropes[at], *map(type, layer)) for at, layer in enumerate(layers)]
        self._dry_front = list(dict(zip(kinds[:last], self._front, strict=True)).values())
        self._dry_tail = list(dict(zip(kinds[last + 1 :], self._tail, strict=True)).values())
        self._last_mixer, self._last_mlp = layers[last]  # of the last layer that stores state

    def embed(self, context: StepContext) -> Tensor:
        return self._embed(context)

    def forward(self, x: Tensor, context: StepContext) -> tuple[Tensor, ...]:
        side = (self._side_input(x, context.batch.ids),) if self._side_input else ()
        for mixer, mlp in self._dry_front if is_dry() else self._front:
            x = mlp(mixer(x, context), context, *side)
        return self._last_mixer(x, context), *side

    def finish(self, carried: tuple[Tensor, ...], context: StepContext) -> Tensor:
        x, *side = carried
        x = self._last_mlp(x, context, *side)
        for mixer, mlp in self._dry_tail if is_dry() else self._tail:
            x = mlp(mixer(x, context), context, *side)
        return self._ops.norm(x, self._norm)


def dense_mlp(kit: Kit, name: str, layer: int, around: Around, bias: bool = False) -> Block:
    return GatedMLP(kit, f"{name}.mlp", around, activation_of(kit.spec.fields), bias=bias)


@dataclass(frozen=True)
class PreNorm:
    """Layers whose blocks each have a norm before them. A layer attends, or is `recurrent`, as its state declares."""

    norms: Norms
    attention: Callable[[Kit, str, int, Around, Tensor | None], Block]
    mlp: BuildBlock = dense_mlp
    recurrent: BuildBlock | None = None

    def layer(self, name: str, layer: int, rotary: Tensor | None) -> Layer:
        kit, around = self.norms.kit, Around(self.norms(f"{name}.input_layernorm"))
        if self.recurrent and rotary is None:
            mixer = self.recurrent(kit, name, layer, around)
        else:
            mixer = self.attention(kit, f"{name}.self_attn", layer, around, rotary)
        return mixer, self.mlp(kit, name, layer, Around(self.norms(f"{name}.post_attention_layernorm")))

    def decoder(self, unused: str = UNUSED, always_tied: bool = False) -> Decoder:
        kit = self.norms.kit
        layers = [self.layer(f"model.layers.{layer}", layer, rotary) for layer, rotary in enumerate(rotary_tables(kit))]
        return Decoder(kit, Vocabulary(kit, always_tied=always_tied), layers, self.norms, unused)


def sandwich_attention(kit: Kit, layer: int, norms: Norms, rotary: Tensor | None, attention: AttentionArgs) -> Block:
    """With a norm before it and one after it, as has the next."""
    name = f"model.layers.{layer}"
    around = Around(norms(f"{name}.input_layernorm"), norms(f"{name}.post_attention_layernorm"))
    return attention(kit, f"{name}.self_attn", layer, around, rotary)


def sandwich_mlp(
    kit: Kit, layer: int, norms: Norms, width: int | None = None, scale: Tensor | None = None, suffix: str = ""
) -> GatedMLP:
    """`scale` multiplies the result. `suffix` ends the name of the norm after it."""
    name = f"model.layers.{layer}"
    before, after = norms(f"{name}.pre_feedforward_layernorm"), norms(f"{name}.post_feedforward_layernorm{suffix}")
    gate = activation_of(kit.spec.fields)
    return GatedMLP(kit, f"{name}.mlp", Around(before, after, scale), gate, width=width)
