"""Qwen3, dense or with experts."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Block, Decoder, PreNorm, dense_mlp
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.mlp import activation_of


def build(kit: Kit) -> Decoder:
    bias, norms = kit.spec.fields.flag("attention_bias"), Norms.of(kit)
    return PreNorm(norms, AttentionArgs(qkv_bias=bias, output_bias=bias, qk_norms=norms), mlp).decoder()


def mlp(kit: Kit, name: str, layer: int, around: Around) -> Block:
    fields = kit.spec.fields
    dense = fields.read(list[int], "mlp_only_layers", default=[])
    if not kit.spec.routing or layer in dense or (layer + 1) % fields.size("decoder_sparse_step", default=1):
        return dense_mlp(kit, name, layer, around)
    routes = router(kit, f"{name}.mlp.gate", shared_gate=f"{name}.mlp.shared_expert_gate")
    shared = f"{name}.mlp.shared_expert"
    return Experts(kit, f"{name}.mlp.experts", routes, around.before, activation_of(fields), shared=shared)
