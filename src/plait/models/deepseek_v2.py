"""DeepSeek-V2: latent attention, and after the first layers routed and shared experts."""

from plait.layers.decoder import Decoder, Stack
from plait.layers.kit import Kit, Norms
from plait.layers.latent import LatentAttention


def build(kit: Kit) -> Decoder:
    return Stack(Norms.of(kit), LatentAttention).decoder()
