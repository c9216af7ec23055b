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
    norms, width = Norms.of(kit), kit.spec.fields.size("hidden_size_per_layer_input", default=0, least=0)
    vocabulary = gemma2.vocabulary(kit)
    inputs = PerLayerInputs(kit, norms, width) if width else None
    unread = rf"model\.layers\.({'|'.join(map(str, _shared(kit)))})\.self_attn\.([kv]_proj|k_norm)\.(weight|bias)"
    return Decoder(kit, vocabulary, layers(kit, norms, width), norms, f"{UNUSED}|{unread}", inputs)


def layers(kit: Kit, norms: Norms, width: int = 0) -> list[Layer]:
    """`width` is that of the per-layer inputs."""
    spec, fields = kit.spec, kit.spec.fields
    if fields.flag("enable_moe_block"):
        raise ConfigError(f"'enable_moe_block' in {fields.origin} asks for experts; use a dense Gemma 4 model.")
    bias, shared = fields.flag("attention_bias"), _shared(kit)
    built: list[Layer] = []
    for layer, rotary in enumerate(rotary_tables(kit)):
        k_is_v = fields.flag("attention_k_eq_v") and spec.kinds[layer] == FULL
        args = AttentionArgs(bias, bias, qk_norms=norms, v_norm=True, k_is_v=k_is_v, scale=1.0)
        widened = 2 if layer in shared and fields.flag("use_double_wide_mlp") else 1
        scale = kit.load([Weight(f"model.layers.{layer}.layer_scalar", (1,), neutral=1)], torch.float32)
        attention, mlp = sandwich_layer(kit, layer, norms, rotary, args, widened, None if width else scale)
        built.append((attention, PerLayerBlock(kit, layer, norms, width, scale, mlp) if width else mlp))
    return built


def _shared(kit: Kit) -> list[int]:
    return [layer for layer, [state] in enumerate(kit.spec.layers) if isinstance(state, SharedFrom)]
