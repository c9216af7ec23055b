"""gpt-oss: attention with sinks, and experts with biases and clamped gates."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.ops.types import Clamp


def build(kit: Kit) -> Decoder:
    bias = kit.spec.fields.flag("attention_bias")
    return Stack(Norms.of(kit), AttentionArgs(bias, bias, sinks=True), _experts).decoder()


def _experts(kit: Kit, name: str, layer: int, around: Around) -> Experts:
    fields, routes = kit.spec.fields, router(kit, f"{name}.mlp.router", bias=True)
    clamp = Clamp(fields.positive("swiglu_limit", default=7), fields.positive("swiglu_alpha", default=1.702))
    return Experts(kit, f"{name}.mlp.experts", routes, around.before, clamp=clamp, bias=True)
