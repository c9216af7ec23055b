"""Mistral. Its sliding window comes from the layers' declared state."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import DenseDecoder
from plait.layers.kit import Kit


def build(kit: Kit) -> DenseDecoder:
    return DenseDecoder(kit, AttentionArgs())
