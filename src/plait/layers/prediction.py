"""A multi-token prediction layer: one more layer of the model's kind, which guesses the next hidden state."""

import re
from dataclasses import dataclass

from torch import Tensor

from plait.layers.attention import rotary_tables
from plait.layers.decoder import PreNorm
from plait.layers.kit import Weight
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

    def __init__(self, recipe: PreNorm, names: PredictionNames) -> None:
        kit, norms = recipe.norms.kit, recipe.norms
        self.unused_tensors = rf"(?!{re.escape(names.layer)}\.).*|.*\.(embed_tokens|head)\.weight|.*\.inv_freq"
        self._ops, hidden = kit.ops, kit.spec.hidden_size
        halves = kit.load([Weight(f"{names.join}.weight", (hidden, 2 * hidden))]).chunk(2, dim=1)
        self._from_token, self._from_hidden = (kit.ops.pack(half.contiguous()) for half in halves)
        self._token_norm, self._hidden_norm, self._norm = map(norms, (names.token_norm, names.hidden_norm, names.norm))
        self._attention, self._mlp = recipe.layer(names.layer, 0, *rotary_tables(kit))

    def forward(self, embedded: Tensor, hidden: Tensor, context: StepContext) -> Tensor:
        """From tokens' embeddings and the hidden states before them, after the final norm, through the attention."""
        x = self._ops.linear(embedded, self._from_token, norm=self._token_norm)
        return self._attention(self._ops.linear(hidden, self._from_hidden, norm=self._hidden_norm, residual=x), context)

    def finish(self, x: Tensor, context: StepContext) -> Tensor:
        """What the output layer reads, and the next draft too."""
        return self._ops.norm(self._mlp(x, context), self._norm)
