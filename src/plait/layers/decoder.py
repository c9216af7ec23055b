"""The dense pre-norm decoder that many families share, under the tensor names that they share."""

from collections.abc import Callable

from torch import Tensor

from plait.layers.attention import Attention, AttentionArgs, rotary_table
from plait.layers.kit import Kit, Weight
from plait.layers.mlp import GatedMLP
from plait.protocol.errors import ConfigError, shown
from plait.state.context import StepContext


class DenseDecoder:
    unused_tensors = r"lm_head\.weight|.*\.rotary_emb\.inv_freq"

    def __init__(self, kit: Kit, attention: AttentionArgs, *, mlp_bias: bool = False) -> None:
        spec, fields = kit.spec, kit.spec.fields
        if (activation := fields.read(str, "hidden_act", default="silu")) not in ("silu", "swish"):
            raise ConfigError(f"The activation {shown(activation)} is not supported; use a model with silu.")
        width, eps = spec.hidden_size, fields.positive("rms_norm_eps", default=1e-6)
        rotary = rotary_table(kit, spec.rope)
        self._ops = kit.ops
        self._embedding = kit.load([Weight("model.embed_tokens.weight", (spec.vocab_size, width))])
        self._blocks: list[Callable[[Tensor, StepContext], Tensor]] = []
        for layer in range(len(spec.layers)):
            name = f"model.layers.{layer}"
            norm = kit.norm(f"{name}.input_layernorm", width, eps)
            self._blocks.append(Attention(kit, f"{name}.self_attn", layer, norm, rotary, attention))
            norm = kit.norm(f"{name}.post_attention_layernorm", width, eps)
            self._blocks.append(GatedMLP(kit, f"{name}.mlp", norm, fields.size("intermediate_size"), bias=mlp_bias))
        self._norm = kit.norm("model.norm", width, eps)
        tied = fields.flag("tie_word_embeddings")
        self._head = self._embedding if tied else kit.matrix([Weight("lm_head.weight", (spec.vocab_size, width))])

    def embed(self, context: StepContext) -> Tensor:
        return self._ops.gather(self._embedding, context.batch.ids)

    def forward(self, x: Tensor, context: StepContext) -> Tensor:
        for block in self._blocks:
            x = block(x, context)
        return self._ops.norm(x, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self._head)
