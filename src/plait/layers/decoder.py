"""The decoder that most families share, under the tensor names that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.config.pooling import Dense, label_count
from plait.config.routing import has_experts
from plait.config.states import SharedFrom
from plait.layers.attention import rotary_tables
from plait.layers.experts import Experts, router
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


@dataclass(frozen=True)
class MlpArgs:
    """Builds a layer's experts if the description gives it any, and else its MLP. The strings name modules."""

    bias: bool = False  # of the MLP
    fused: str | None = None  # the one in which a checkpoint holds the MLP's gate and up
    shared: str = "shared_experts"

    def __call__(self, kit: Kit, layer_name: str, layer: int, around: Around) -> Block:
        spec, name = kit.spec, f"{layer_name}.mlp"
        if not (spec.routing and has_experts(spec.fields, spec.follows + layer)):
            return GatedMLP(kit, name, around, bias=self.bias, fused=self.fused)
        routes = router(kit, f"{name}.gate", shared_gate=f"{name}.{self.shared}_gate")
        return Experts(kit, f"{name}.experts", routes, around.before, shared=f"{name}.{self.shared}")


@dataclass(frozen=True)
class NormNames:
    """Within a layer, of the norms before and after each of its two blocks. None where there is none."""

    mixer: tuple[str | None, str | None] = ("input_layernorm", None)
    mlp: tuple[str | None, str | None] = ("post_attention_layernorm", None)


@dataclass(frozen=True)
class Stack:
    """Layers of two blocks. The first attends, or is `recurrent`, as the layer's state declares."""

    norms: Norms
    attention: Callable[[Kit, str, int, Around, Tensor | None], Block]
    mlp: Callable[[Kit, str, int, Around], Callable[..., Tensor]] = MlpArgs()
    recurrent: BuildBlock | None = None
    names: NormNames = NormNames()

    def layer(self, name: str, layer: int, rotary: Tensor | None) -> Layer:
        kit, around = self.norms.kit, self._around(name, self.names.mixer)
        if self.recurrent and rotary is None:
            mixer = self.recurrent(kit, name, layer, around)
        else:
            mixer = self.attention(kit, f"{name}.self_attn", layer, around, rotary)
        return mixer, self.mlp(kit, name, layer, self._around(name, self.names.mlp))

    def layers(self) -> list[Layer]:
        rotaries = enumerate(rotary_tables(self.norms.kit))
        return [self.layer(f"model.layers.{layer}", layer, rotary) for layer, rotary in rotaries]

    def decoder(self, unused: str = UNUSED, vocabulary: Callable[[Kit], Vocabulary] = Vocabulary) -> Decoder:
        kit, layers = self.norms.kit, self.layers()
        return Decoder(kit, vocabulary(kit), layers, self.norms, unused)

    def _around(self, layer: str, names: tuple[str | None, str | None]) -> Around:
        before, after = (self.norms(f"{layer}.{name}") if name else None for name in names)
        return Around(before, after)
