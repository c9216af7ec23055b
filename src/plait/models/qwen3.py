"""The dense Qwen3 models."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, dense_decoder
from plait.layers.kit import Kit, Norms


def build(kit: Kit) -> Decoder:
    bias = kit.spec.fields.flag("attention_bias")
    return dense_decoder(kit, AttentionArgs(qkv_bias=bias, output_bias=bias, qk_norms=Norms.of(kit)))
