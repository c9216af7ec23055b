"""OLMo 2: a norm after each block and none before, and norms over the whole of Q and of K."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, NormNames, Stack
from plait.layers.kit import Kit, Norms

_NORMS = NormNames(mixer=(None, "post_attention_layernorm"), mlp=(None, "post_feedforward_layernorm"))


def build(kit: Kit) -> Decoder:
    bias, norms = kit.spec.fields.flag("attention_bias"), Norms.of(kit)
    return Stack(norms, AttentionArgs(bias, bias, qk_norms=norms, norms_span_heads=True), names=_NORMS).decoder()
