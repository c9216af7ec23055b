"""GLM-4.5: DeepSeek-V3 with ordinary attention."""

from plait.layers.attention import AttentionArgs
from plait.layers.decoder import Decoder, Stack
from plait.layers.kit import Kit, Norms
from plait.layers.prediction import Predictor
from plait.models import deepseek_v3


def build(kit: Kit) -> Decoder | Predictor:
    fields, norms = kit.spec.fields, Norms.of(kit)
    attention = AttentionArgs(fields.flag("attention_bias"), qk_norms=norms if fields.flag("use_qk_norm") else None)
    return deepseek_v3.from_stack(Stack(norms, attention))
