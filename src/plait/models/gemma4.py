"""Gemma 4, for text."""

import torch

from plait.config.kinds import FULL
from plait.config.states import SharedFrom
from plait.layers.attention import AttentionArgs, rotary_tables
from plait.layers.decoder import UNUSED, Decoder, Layer, sandwich_layer
from plait.layers.kit import Kit, Norms, Weight
from plait.layers.per_layer import PerLayerBlock, PerLayerInputs
from plait.models import gemma2
from plait.protocol.errors import ConfigError


def build(kit: Kit) -> Decoder:
    spec, fields, norms = kit.spec, kit.spec.fields, Norms.of(kit)
    if fields.flag("enable_moe_block"):
        raise ConfigError(f"'enable_moe_block' in {fields.origin} asks for experts; use a dense Gemma 4 model.")
    width, bias = fields.size("hidden_size_per_layer_input", default=0, least=0), fields.flag("attention_bias")
    shared = [layer for layer, [state] in enumerate(spec.layers) if isinstance(state, SharedFrom)]
    vocabulary = gemma2.vocabulary(kit)
    inputs = PerLayerInputs(kit, norms, width) if width else None
    layers: list[Layer] = []
    for layer, rotary in enumerate(rotary_tables(kit)):
        k_is_v = fields.flag("attention_k_eq_v") and spec.kinds[layer] == FULL
        args = AttentionArgs(bias, bias, qk_norms=norms, v_norm=True, k_is_v=k_is_v, scale=1.0)
        widened = 2 if layer in shared and fields.flag("use_double_wide_mlp") else 1
        scale = kit.load([Weight(f"model.layers.{layer}.layer_scalar", (1,), neutral=1)], torch.float32)
        attention, mlp = sandwich_layer(kit, layer, norms, rotary, args, widened, None if width else scale)
        layers.append((attention, PerLayerBlock(kit, layer, norms, width, scale, mlp) if width else mlp))
    unread = rf"model\.layers\.({'|'.join(map(str, shared))})\.self_attn\.([kv]_proj|k_norm)\.(weight|bias)"
    return Decoder(kit, vocabulary, layers, norms, f"{UNUSED}|{unread}", inputs)
