"""Llama 2 and 3, and the many models that reuse their architecture."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, MlpArgs, Stack
from plait.layers.kit import Kit, Norms


def build(kit: Kit) -> Decoder:
    bias = kit.spec.fields.flag("attention_bias")
    mlp = MlpArgs(bias=kit.spec.fields.flag("mlp_bias"))
    return Stack(Norms.of(kit), AttentionArgs(qkv_bias=bias, output_bias=bias), mlp).decoder()
