"""Llama 2 and 3, and the many models that reuse their architecture."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, dense_decoder
from plait.layers.kit import Kit


def build(kit: Kit) -> Decoder:
    bias = kit.spec.fields.flag("attention_bias")
    return dense_decoder(kit, AttentionArgs(qkv_bias=bias, output_bias=bias), mlp_bias=kit.spec.fields.flag("mlp_bias"))
