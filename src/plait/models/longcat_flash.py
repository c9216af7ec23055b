"""LongCat-Flash, and with n-gram tables LongCat-Flash-Lite."""

import torch
from torch import Tensor

from plait.layers.attention import rotary_tables
from plait.layers.decoder import UNUSED, Decoder
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.latent import LatentAttention
from plait.layers.linear import Around
from plait.layers.mlp import GatedMLP
from plait.layers.ngrams import NgramEmbedding
from plait.layers.vocabulary import Vocabulary
from plait.state.context import StepContext


def build(kit: Kit) -> Decoder:
    spec, norms, vocabulary = kit.spec, Norms.of(kit), Vocabulary(kit)
    assert spec.routing
    embed = NgramEmbedding(kit, "model.ngram_embeddings", spec.grams, vocabulary.embed) if spec.grams else None
    layers = [
        (_Layer(kit, layer, norms, rotary), lambda x, context: x) for layer, rotary in enumerate(rotary_tables(kit))
    ]
    # Early releases of transformers 5 save weights for the identity experts too.
    identities = "|".join(map(str, range(spec.routing.experts, spec.routing.choices)))
    unused = rf"{UNUSED}|model\.mtp\..*|.*\.experts\.({identities})\..*"
    return Decoder(kit, vocabulary, layers, norms, unused, embed=embed)


class _Layer:
    """Two attentions, each with an MLP. The experts read what the first MLP reads, and join after the second."""

    def __init__(self, kit: Kit, layer: int, norms: Norms, rotary: Tensor | None) -> None:
        fields, name = kit.spec.fields, f"model.layers.{layer}"

        def gain(part: str) -> float:
            rank = fields.count(f"{part}_lora_rank")
            return (kit.spec.hidden_size / rank) ** 0.5 if rank and fields.flag(f"mla_scale_{part}_lora") else 1.0

        def attention(block: int) -> LatentAttention:
            around, gains = Around(norms(f"{name}.input_layernorm.{block}")), (gain("q"), gain("kv"))
            return LatentAttention(kit, f"{name}.self_attn.{block}", layer, around, rotary, block, gains)

        self._ops, self._attentions, width = kit.ops, [attention(0), attention(1)], fields.size("ffn_hidden_size")
        self._norm, second = (norms(f"{name}.post_attention_layernorm.{block}") for block in (0, 1))
        self._mlps = [
            GatedMLP(kit, f"{name}.mlps.{block}", Around(norm), width=width)
            for block, norm in enumerate((None, second))
        ]
        own, bias = f"{name}.mlp.router", fields.flag("router_bias")
        routes = router(kit, f"{own}.classifier", bias=bias, dtype=torch.float32, preferences=own)
        self._experts = Experts(kit, f"{name}.mlp.experts", routes, None)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        x = self._attentions[0](x, context)
        shortcut = self._ops.norm(x, self._norm)
        x = self._attentions[1](self._mlps[0].onto(shortcut, x), context)
        return self._experts.onto_part(shortcut, self._mlps[1].part(x), context)
