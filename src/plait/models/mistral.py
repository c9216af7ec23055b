"""Mistral. Its sliding window comes from the layers' declared state."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, dense_decoder
from plait.layers.kit import Kit


def build(kit: Kit) -> Decoder:
    return dense_decoder(kit, AttentionArgs())
