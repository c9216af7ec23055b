"""Qwen3, dense or with experts."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.kit import Kit, Norms


def build(kit: Kit) -> Decoder:
    bias, norms = kit.spec.fields.flag("attention_bias"), Norms.of(kit)
    return Stack(norms, AttentionArgs(qkv_bias=bias, output_bias=bias, qk_norms=norms)).decoder()
