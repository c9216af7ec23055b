"""The dense Qwen3.5 models, for text."""

from plait.config.families.qwen3_5 import delta_shape
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import UNUSED, Decoder, pre_norm_layers
from plait.layers.delta import GatedDelta
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.mlp import activation_of
from plait.layers.vocabulary import Vocabulary
from plait.protocol.errors import ConfigError


def build(kit: Kit) -> Decoder:
    fields, norms = kit.spec.fields, Norms.of(kit, plus_one=True)
    if activation_of(fields) != "silu":
        raise ConfigError(f"'hidden_act' in {fields.origin} must be silu, which the convolution uses too.")

    def gated_delta(name: str, layer: int, around: Around) -> GatedDelta:
        return GatedDelta(kit, f"{name}.linear_attn", layer, around, delta_shape(fields), Norms.of(kit))

    bias = fields.flag("attention_bias")
    attention = AttentionArgs(bias, bias, qk_norms=norms, gated=fields.flag("attn_output_gate", default=True))
    layers = pre_norm_layers(kit, norms, attention, gated_delta)
    return Decoder(kit, Vocabulary(kit), layers, norms, rf"{UNUSED}|mtp\..*|model\.visual\..*")
