"""The dense Qwen3 models."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import DenseDecoder
from plait.layers.kit import Kit


def build(kit: Kit) -> DenseDecoder:
    bias = kit.spec.fields.flag("attention_bias")
    return DenseDecoder(kit, AttentionArgs(qkv_bias=bias, output_bias=bias, qk_norm=True))
