"""Gemma 3, for text: Gemma 2 with a QK norm in place of the cap on attention scores."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder
from plait.layers.kit import Kit, Norms
from plait.models import gemma2


def build(kit: Kit) -> Decoder:
    return gemma2.decoder(kit, AttentionArgs(qk_norms=Norms.of(kit, plus_one=True)))
