"""DeepSeek-V2: latent attention, and after the first layers routed and shared experts."""

from plait.layers.decoder import Block, Decoder, PreNorm, dense_mlp
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.latent import LatentAttention
from plait.layers.linear import Around
from plait.layers.mlp import activation_of


def build(kit: Kit) -> Decoder:
    return PreNorm(Norms.of(kit), LatentAttention, mlp).decoder()


def mlp(kit: Kit, name: str, layer: int, around: Around) -> Block:
    fields, index = kit.spec.fields, kit.spec.follows + layer
    first, every = fields.size("first_k_dense_replace", default=0, least=0), fields.size("moe_layer_freq", default=1)
    if index < first or index % every:
        return dense_mlp(kit, name, layer, around)
    routes, shared = router(kit, f"{name}.mlp.gate"), f"{name}.mlp.shared_experts"
    return Experts(kit, f"{name}.mlp.experts", routes, around.before, activation_of(fields), shared=shared)
