"""Gemma 4, for text."""

import torch
from torch import Tensor

from plait.config.kinds import FULL
from plait.config.states import SharedFrom
from plait.layers.attention import AttentionArgs, rotary_tables
from plait.layers.decoder import UNUSED, sandwich_layer
from plait.layers.kit import Kit, Norms, Weight
from plait.layers.per_layer import PerLayerBlock, PerLayerInputs
from plait.models import gemma2
from plait.protocol.errors import ConfigError
from plait.state.context import StepContext


class Gemma4:
    def __init__(self, kit: Kit) -> None:
        spec, fields, norms = kit.spec, kit.spec.fields, Norms.of(kit)
        if fields.flag("enable_moe_block"):
            raise ConfigError(f"'enable_moe_block' in {fields.origin} asks for experts; use a dense Gemma 4 model.")
        width, bias = fields.size("hidden_size_per_layer_input", default=0, least=0), fields.flag("attention_bias")
        shared = [layer for layer, [state] in enumerate(spec.layers) if isinstance(state, SharedFrom)]
        unread = rf"model\.layers\.({'|'.join(map(str, shared))})\.self_attn\.([kv]_proj|k_norm)\.(weight|bias)"
        vocabulary = gemma2.vocabulary(kit)
        self.unused_tensors, self.logits = f"{UNUSED}|{unread}", vocabulary.logits
        self._ops, self._embed, self._norm = kit.ops, vocabulary.embed, norms("model.norm")
        self._last_to_store = len(spec.layers) - len(shared) - 1
        self._inputs = PerLayerInputs(kit, norms, width) if width else None
        self._attentions, self._mlps, self._per_layer = [], [], []
        for layer, rotary in enumerate(rotary_tables(kit)):
            k_is_v = fields.flag("attention_k_eq_v") and spec.kinds[layer] == FULL
            args = AttentionArgs(bias, bias, qk_norms=norms, v_norm=True, k_is_v=k_is_v, scale=1.0)
            widened = 2 if layer in shared and fields.flag("use_double_wide_mlp") else 1
            scale = kit.load([Weight(f"model.layers.{layer}.layer_scalar", (1,), neutral=1)], torch.float32)
            attention, mlp = sandwich_layer(kit, layer, norms, rotary, args, widened, None if width else scale)
            self._attentions.append(attention)
            self._mlps.append(mlp)
            if width:
                self._per_layer.append(PerLayerBlock(kit, layer, norms, width, scale))

    def embed(self, context: StepContext) -> Tensor:
        return self._embed(context.batch.ids)

    def forward(self, x: Tensor, context: StepContext) -> tuple[Tensor, ...]:
        inputs = (self._inputs(x, context.batch.ids),) if self._inputs else ()
        for layer in range(self._last_to_store):
            x = self._after_attention(layer, self._attentions[layer](x, context), *inputs)
        return self._attentions[self._last_to_store](x, context), *inputs

    def finish(self, carried: tuple[Tensor, ...], context: StepContext) -> Tensor:
        x = self._after_attention(self._last_to_store, *carried)
        for layer in range(self._last_to_store + 1, len(self._attentions)):
            x = self._after_attention(layer, self._attentions[layer](x, context), *carried[1:])
        return self._ops.norm(x, self._norm)

    def _after_attention(self, layer: int, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        x = self._mlps[layer](x)
        return x if inputs is None else self._per_layer[layer](x, inputs)


build = Gemma4
