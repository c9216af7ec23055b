"""A multi-token prediction layer: one more layer of the model's kind, which guesses the next hidden state."""

import re
from dataclasses import dataclass

from torch import Tensor

from plait.layers.attention import rotary_tables
from plait.layers.decoder import Stack
from plait.layers.linear import Join
from plait.state.context import StepContext


@dataclass(frozen=True)
class PredictionNames:
    token_norm: str
    hidden_norm: str
    join: str
    layer: str
    norm: str


class Predictor:
    """It uses its target's embedding and output layer, even where the checkpoint has copies of them."""

    def __init__(self, stack: Stack, names: PredictionNames) -> None:
        kit, norms = stack.norms.kit, stack.norms
        self.unused_tensors = rf"(?!{re.escape(names.layer)}\.).*|.*\.(embed_tokens|head)\.weight|.*\.inv_freq"
        self._join = Join(kit, names.join, kit.spec.hidden_size, norms(names.token_norm), norms(names.hidden_norm))
        self._ops, self._norm = kit.ops, norms(names.norm)
        self._attention, self._mlp = stack.layer(names.layer, 0, *rotary_tables(kit))

    def forward(self, embedded: Tensor, hidden: Tensor, context: StepContext) -> Tensor:
        """From tokens' embeddings and the hidden states before them, after the final norm, through the attention."""
        return self._attention(self._join(embedded, hidden), context)

    def finish(self, x: Tensor, context: StepContext) -> Tensor:
        """What the output layer reads, and the next draft too."""
        return self._ops.norm(self._mlp(x, context), self._norm)
