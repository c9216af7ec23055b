"""Gemma 4, for text."""

from dataclasses import replace

import torch
from torch import Tensor

from plait.config.kinds import FULL
from plait.config.states import SharedFrom
from plait.layers.attention import AttentionArgs
from plait.layers.decoder import UNUSED, Block, Decoder, Layer, Stack
from plait.layers.experts import Experts, router
from plait.layers.kit import Kit, Norms
from plait.layers.linear import Around
from plait.layers.mlp import GatedMLP
from plait.layers.per_layer import PerLayerBlock, PerLayerInputs
from plait.layers.weights import Weight
from plait.models import gemma2
from plait.ops.types import Norm
from plait.state.context import StepContext


def build(kit: Kit) -> Decoder:
    norms, width = Norms.of(kit), kit.spec.fields.count("hidden_size_per_layer_input")
    vocabulary = gemma2.vocabulary(kit)
    inputs = PerLayerInputs(kit, norms, width) if width else None
    unread = rf"model\.layers\.({'|'.join(map(str, _shared(kit)))})\.self_attn\.([kv]_proj|k_norm)\.(weight|bias)"
    return Decoder(kit, vocabulary, layers(kit, norms, width), norms, f"{UNUSED}|{unread}", inputs)


def layers(kit: Kit, norms: Norms, width: int = 0) -> list[Layer]:
    """`width` is that of the per-layer inputs."""
    spec, fields = kit.spec, kit.spec.fields
    bias, shared = fields.flag("attention_bias"), _shared(kit)

    def attention(kit: Kit, name: str, layer: int, around: Around, rotary: Tensor | None) -> Block:
        k_is_v = fields.flag("attention_k_eq_v") and spec.kinds[layer] == FULL
        args = AttentionArgs(bias, bias, qk_norms=norms, v_norm=True, k_is_v=k_is_v, scale=1.0)
        return args(kit, name, layer, around, rotary)

    def mlp(kit: Kit, name: str, layer: int, around: Around) -> Block | PerLayerBlock:
        inner = fields.size("intermediate_size") * (2 if layer in shared and fields.flag("use_double_wide_mlp") else 1)
        scale = kit.load([Weight(f"{name}.layer_scalar", (1,), neutral=1)], torch.float32)
        around = around if width else replace(around, scale=scale)  # it belongs to the layer's last block
        block: Block
        if spec.routing:
            block = _BesideExperts(kit, name, norms, around, inner)
        else:
            block = GatedMLP(kit, f"{name}.mlp", around, width=inner)
        return PerLayerBlock(kit, layer, norms, width, scale, block) if width else block

    return Stack(norms, attention, mlp, names=gemma2.SANDWICH).layers()


class _BesideExperts:
    """The MLP and the experts each have norms around them, and their sum has one more."""

    def __init__(self, kit: Kit, name: str, norms: Norms, around: Around, width: int) -> None:
        assert around.after
        self._ops, self._last, self._scale, hidden = kit.ops, around.after, around.scale, kit.spec.hidden_size
        own = Around(around.before, norms(f"{name}.post_feedforward_layernorm_1"))
        self._mlp = GatedMLP(kit, f"{name}.mlp", own, width=width)
        weight = kit.load([Weight(f"{name}.router.scale", (hidden,), neutral=hidden**0.5)], torch.float32)
        routes = router(kit, f"{name}.router.proj", scales=f"{name}.router.per_expert_scale")
        routes = replace(routes, norm=Norm(weight.mul_(hidden**-0.5), norms.eps))
        self._experts = Experts(kit, f"{name}.experts", routes, norms(f"{name}.pre_feedforward_layernorm_2"))
        self._after = norms(f"{name}.post_feedforward_layernorm_2")

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        mixed = self._ops.norm(self._experts.onto(x, None, context), self._after)
        return self._ops.norm(self._mlp.onto(x, mixed), self._last, residual=x, scale=self._scale)


def _shared(kit: Kit) -> list[int]:
    return [layer for layer, [state] in enumerate(kit.spec.layers) if isinstance(state, SharedFrom)]
