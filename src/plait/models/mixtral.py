"""Mixtral: Mistral with experts in every layer."""

from plait.config.activation import activation_of
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around


def build(kit: Kit) -> Decoder:
    return Stack(Norms.of(kit), AttentionArgs(), _experts).decoder()


def _experts(kit: Kit, name: str, layer: int, around: Around) -> Experts:
    routes = router(kit, f"{name}.mlp.gate")
    return Experts(kit, f"{name}.mlp.experts", routes, around.before, activation_of(kit.spec.fields))
