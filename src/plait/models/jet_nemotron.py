"""Jet-Nemotron: Qwen2.5 with JetBlocks in place of most attention layers."""

from plait.config.families.jet_nemotron import delta_shape, jet_settings
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, pre_norm_layers
from plait.layers.delta import DynamicDelta
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.vocabulary import Vocabulary


def build(kit: Kit) -> Decoder:
    norms = Norms.of(kit)

    def jet_block(name: str, layer: int, around: Around) -> DynamicDelta:
        shape, jet = delta_shape(kit.spec.fields), jet_settings(kit.spec.fields)
        seeds = shape.channels // jet.size("dconv_generator_reduction", most=shape.channels)
        own_norms = Norms(kit, jet.positive("norm_eps", default=1e-5))
        return DynamicDelta(kit, f"{name}.self_attn", layer, around, shape, own_norms, seeds)

    layers = pre_norm_layers(kit, norms, AttentionArgs(qkv_bias=True), jet_block)
    return Decoder(kit, Vocabulary(kit, always_tied=True), layers, norms)
