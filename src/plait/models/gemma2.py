"""Gemma 2, and what later generations keep of it."""

from dataclasses import replace

from plait.config.fields import Fields
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, NormNames, Stack
from plait.layers.kit import Kit, Norms
from plait.layers.vocabulary import Vocabulary

SANDWICH = NormNames(
    mixer=("input_layernorm", "post_attention_layernorm"),
    mlp=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


def build(kit: Kit) -> Decoder:
    return decoder(kit, AttentionArgs(cap=_cap(kit.spec.fields, "attn_logit_softcapping")))


def decoder(kit: Kit, attention: AttentionArgs) -> Decoder:
    fields, norms = kit.spec.fields, Norms.of(kit, plus_one=True)
    bias, scale = fields.flag("attention_bias"), fields.positive("query_pre_attn_scalar") ** -0.5
    attention = replace(attention, qkv_bias=bias, output_bias=bias, scale=scale)
    return Stack(norms, attention, names=SANDWICH).decoder(vocabulary=vocabulary)


def vocabulary(kit: Kit) -> Vocabulary:
    return Vocabulary(kit, scale=kit.spec.hidden_size**0.5, cap=_cap(kit.spec.fields, "final_logit_softcapping"))


def _cap(fields: Fields, key: str) -> float | None:
    return fields.positive(key) if fields.has(key) else None
