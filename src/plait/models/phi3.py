"""Phi-3, Phi-3.5-mini and Phi-4: Llama, with the projections into each block stored as one."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, MlpArgs, Stack
from plait.layers.kit import Kit, Norms


def build(kit: Kit) -> Decoder:
    return Stack(Norms.of(kit), AttentionArgs(fused="qkv_proj"), MlpArgs(fused="gate_up_proj")).decoder()
