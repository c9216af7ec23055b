"""One of transformers' models, cut open after its embedding, at its attention and before its head."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

# Q, K and V as [tokens, their heads, head_dim], the mask and the keywords; gives [tokens, heads * head_dim].
Attention = Callable[[Tensor, Tensor, Tensor, Any, Mapping[str, Any]], Tensor]

OWN, UNMASKED, MASKED = "eager", "plait", "plait-masked"
# Not every model passes its keywords on to the attention function, so the step cannot travel as one.
_attention: ContextVar[Attention] = ContextVar("attention")


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    q, k, v = (part[0].transpose(0, 1) for part in (q, k, v))
    return _attention.get()(q, k, v, attention_mask, options).view(1, *q.shape), None


for _name in (UNMASKED, MASKED):
    AttentionInterface.register(_name, _attend)
# transformers makes no mask for a name that has no such function. This one hands on the rule of who sees whom.
AttentionMaskInterface.register(MASKED, lambda *, mask_function, **sizes: mask_function)


class Hosted:
    def __init__(self, whole: Any) -> None:
        self.whole, self.embedding = whole, whole.get_input_embeddings()
        self._trunk = whole.get_decoder()
        self._layers = self._trunk.forward
        self._output_type: Any = None

    def attend_by(self, name: str) -> None:
        for module in self.whole.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = name

    def hidden(self, x: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """A step's tokens pass as one sequence."""
        token = _attention.set(attention)
        try:
            output = self._layers(inputs_embeds=x[None], position_ids=positions[None], use_cache=False)
        finally:
            _attention.reset(token)
        self._output_type = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def cut_off_head(self) -> None:
        """From now on the whole model takes hidden states for embeddings, and does only what follows its layers.

        So its logits get whatever scale, bias or cap it has.
        """
        output_type = self._output_type
        self._trunk.forward = lambda *_, inputs_embeds, **others: output_type(last_hidden_state=inputs_embeds)

    def logits(self, hidden: Tensor) -> Tensor:
        positions = hidden.new_zeros(1, len(hidden), dtype=torch.int64)
        logits: Tensor = self.whole(inputs_embeds=hidden[None], position_ids=positions, use_cache=False).logits[0]
        return logits
