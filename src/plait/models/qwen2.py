"""Qwen2 and Qwen2.5."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.kit import Kit, Norms


def build(kit: Kit) -> Decoder:
    return Stack(Norms.of(kit), AttentionArgs(qkv_bias=True)).decoder()
