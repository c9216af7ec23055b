"""Qwen3.5, for text, dense or with experts; and Qwen3-Next."""

from plait.config.activation import activation_of
from plait.config.recurrent import gated_delta
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import UNUSED, Decoder, MlpArgs, Stack
from plait.layers.delta import GatedDelta
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.prediction import PredictionNames, Predictor
from plait.protocol.errors import ConfigError

_PREDICTION = PredictionNames(
    "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"
)


def build(kit: Kit) -> Decoder | Predictor:
    fields, norms = kit.spec.fields, Norms.of(kit, plus_one=True)
    if activation_of(fields) != "silu":
        raise ConfigError(f"'hidden_act' in {fields.origin} must be silu, which the convolution uses too.")

    by_head = kit.spec.family == "qwen3_next"  # whose recurrent layers' projections are stored in another order

    def recurrent(kit: Kit, name: str, layer: int, around: Around) -> GatedDelta:
        return GatedDelta(kit, f"{name}.linear_attn", layer, around, gated_delta(fields), Norms.of(kit), by_head)

    bias = fields.flag("attention_bias")
    attention = AttentionArgs(bias, bias, qk_norms=norms, gated=fields.flag("attn_output_gate"))
    stack = Stack(norms, attention, MlpArgs(shared="shared_expert"), recurrent)
    return Predictor(stack, _PREDICTION) if kit.spec.follows else stack.decoder(rf"{UNUSED}|mtp\..*|model\.visual\..*")
