"""DeepSeek-V2: latent attention, and after the first layers routed and shared experts."""

from plait.config.activation import activation_of
from plait.config.routing import has_experts
from plait.layers.decoder import Block, Decoder, Stack, dense_mlp
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.latent import LatentAttention
from plait.layers.linear import Around


def build(kit: Kit) -> Decoder:
    return Stack(Norms.of(kit), LatentAttention, mlp).decoder()


def mlp(kit: Kit, name: str, layer: int, around: Around) -> Block:
    fields = kit.spec.fields
    if not has_experts(fields, kit.spec.follows + layer):
        return dense_mlp(kit, name, layer, around)
    routes, shared = router(kit, f"{name}.mlp.gate"), f"{name}.mlp.shared_experts"
    return Experts(kit, f"{name}.mlp.experts", routes, around.before, activation_of(fields), shared=shared)
