"""The decoder that most families share, under the tensor names that they share."""

from collections.abc import Callable, Sequence

from torch import Tensor

from plait.config.states import SharedFrom
from plait.layers.attention import Attention, AttentionArgs, rotary_tables
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.mlp import GatedMLP, activation_of
from plait.layers.vocabulary import Vocabulary
from plait.state.context import StepContext

Mixer = Callable[[Tensor, StepContext], Tensor]
Layer = tuple[Mixer, Callable[..., Tensor]]  # a block that has state, and one that takes each token alone
BuildMixer = Callable[[str, int, Around], Mixer]  # from its layer's name and index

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
    ) -> None:
        self.unused_tensors, self.logits = unused, vocabulary.logits
        self._ops, self._embed, self._norm = kit.ops, vocabulary.embed, norms("model.norm")
        self._side_input = side_input
        last = max(layer for layer, [state] in enumerate(kit.spec.layers) if not isinstance(state, SharedFrom))
        self._front, self._tail = layers[:last], layers[last + 1 :]
        self._last_mixer, self._last_mlp = layers[last]  # of the last layer that stores state

    def embed(self, context: StepContext) -> Tensor:
        return self._embed(context.batch.ids)

    def forward(self, x: Tensor, context: StepContext) -> tuple[Tensor, ...]:
        side = (self._side_input(x, context.batch.ids),) if self._side_input else ()
        for mixer, mlp in self._front:
            x = mlp(mixer(x, context), *side)
        return self._last_mixer(x, context), *side

    def finish(self, carried: tuple[Tensor, ...], context: StepContext) -> Tensor:
        x, *side = carried
        x = self._last_mlp(x, *side)
        for mixer, mlp in self._tail:
            x = mlp(mixer(x, context), *side)
        return self._ops.norm(x, self._norm)


def pre_norm_layers(
    kit: Kit, norms: Norms, attention: AttentionArgs, recurrent: BuildMixer | None = None, *, mlp_bias: bool = False
) -> list[Layer]:
    """Each block has a norm before it. A layer attends, or is `recurrent`, as its state declares."""
    layers: list[Layer] = []
    for layer, rotary in enumerate(rotary_tables(kit)):
        name = f"model.layers.{layer}"
        around = Around(norms(f"{name}.input_layernorm"))
        if recurrent and rotary is None:
            mixer = recurrent(name, layer, around)
        else:
            mixer = Attention(kit, f"{name}.self_attn", layer, around, rotary, attention)
        around = Around(norms(f"{name}.post_attention_layernorm"))
        layers.append((mixer, GatedMLP(kit, f"{name}.mlp", around, activation_of(kit.spec.fields), bias=mlp_bias)))
    return layers


def sandwich_layer(
    kit: Kit,
    layer: int,
    norms: Norms,
    rotary: Tensor | None,
    attention: AttentionArgs,
    widened: int = 1,
    scale: Tensor | None = None,
) -> Layer:
    """Each block has a norm before it and one after it. `scale` multiplies the layer's result."""
    name = f"model.layers.{layer}"
    around = Around(norms(f"{name}.input_layernorm"), norms(f"{name}.post_attention_layernorm"))
    mixer = Attention(kit, f"{name}.self_attn", layer, around, rotary, attention)
    around = Around(norms(f"{name}.pre_feedforward_layernorm"), norms(f"{name}.post_feedforward_layernorm"), scale)
    gate = activation_of(kit.spec.fields, "hidden_activation")
    return mixer, GatedMLP(kit, f"{name}.mlp", around, gate, widened=widened)


def dense_decoder(kit: Kit, attention: AttentionArgs, *, mlp_bias: bool = False) -> Decoder:
    norms = Norms.of(kit)
    return Decoder(kit, Vocabulary(kit), pre_norm_layers(kit, norms, attention, mlp_bias=mlp_bias), norms)
