"""Mistral and Mixtral. The sliding window and the experts come from the description."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.kit import Kit, Norms


def build(kit: Kit) -> Decoder:
    return Stack(Norms.of(kit), AttentionArgs()).decoder()
