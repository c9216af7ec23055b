"""Qwen2 and Qwen2.5."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import DenseDecoder
from plait.layers.kit import Kit


def build(kit: Kit) -> DenseDecoder:
    return DenseDecoder(kit, AttentionArgs(qkv_bias=True))
