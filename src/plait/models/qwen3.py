"""Qwen3, dense or with experts."""

from plait.config.activation import activation_of
from plait.config.routing import has_experts
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Block, Decoder, Stack, dense_mlp
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around


def build(kit: Kit) -> Decoder:
    bias, norms = kit.spec.fields.flag("attention_bias"), Norms.of(kit)
    return Stack(norms, AttentionArgs(qkv_bias=bias, output_bias=bias, qk_norms=norms), mlp).decoder()


def mlp(kit: Kit, name: str, layer: int, around: Around) -> Block:
    fields = kit.spec.fields
    if not (kit.spec.routing and has_experts(fields, layer)):
        return dense_mlp(kit, name, layer, around)
    routes = router(kit, f"{name}.mlp.gate", shared_gate=f"{name}.mlp.shared_expert_gate")
    shared = f"{name}.mlp.shared_expert"
    return Experts(kit, f"{name}.mlp.experts", routes, around.before, activation_of(fields), shared=shared)
