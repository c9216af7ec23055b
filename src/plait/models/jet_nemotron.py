"""Jet-Nemotron: Qwen2.5 with JetBlocks in place of most attention layers."""

from functools import partial

from plait.config.families.jet_nemotron import delta_shape, jet_settings
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.delta import DynamicDelta
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.vocabulary import Vocabulary


def build(kit: Kit) -> Decoder:
    stack = Stack(Norms.of(kit), AttentionArgs(qkv_bias=True), recurrent=_jet_block)
    return stack.decoder(vocabulary=partial(Vocabulary, always_tied=True))


def _jet_block(kit: Kit, name: str, layer: int, around: Around) -> DynamicDelta:
    shape, jet = delta_shape(kit.spec.fields), jet_settings(kit.spec.fields)
    norms = Norms(kit, jet.positive("norm_eps", default=1e-5))
    return DynamicDelta(kit, f"{name}.self_attn", layer, around, shape, norms)
