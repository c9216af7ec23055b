"""Chooses each sequence's next token. A step pays only for what its requests use."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.ops.interface import Ops
from plait.ops.types import Biases, Masks, Table
from plait.protocol.request import LogprobOptions, Request
from plait.sampling.logprobs import PendingLogprobs, score
from plait.state.transfer import upload

_ALWAYS = 2**31
# Still finite in float32 once divided by the lowest temperature, so that a grammar overrules any bias.
_LARGEST_BIAS = 1e30


class Sampler:
    def __init__(self, ops: Ops, table: Table) -> None:
        self._ops = ops
        self._table = table
        self._penalized: set[int] = set()
        self._filtered: set[int] = set()
        self._biases: dict[int, NDArray[np.float64]] = {}  # row -> [entries, 3]: token, until, value
        self.logprob_options: dict[int, LogprobOptions] = {}

    def join(self, row: int, request: Request) -> None:
        """Replaces all that was known of the row's last request."""
        params = request.params
        for rows, member in ((self._penalized, params.penalized), (self._filtered, params.filtered)):
            (rows.add if member else rows.discard)(row)
        lowest = -_LARGEST_BIAS if request.guided else -np.inf
        entries = [(token, _ALWAYS, max(min(bias, _LARGEST_BIAS), lowest)) for token, bias in params.logit_bias.items()]
        if params.min_new_tokens:
            entries += [(token, params.min_new_tokens, lowest) for token in request.stop_ids]
        self._biases.pop(row, None)
        self.logprob_options.pop(row, None)
        if entries:
            self._biases[row] = np.array(entries, np.float64)
        if request.logprobs:
            self.logprob_options[row] = request.logprobs

    def needs_only_the_table(self, rows: list[int]) -> bool:
        """Whether `draw_by_table` serves these rows."""
        others = self._penalized.union(self._biases, self.logprob_options)
        return not others or others.isdisjoint(rows)

    def draw_by_table(self, logits: Tensor, places: Tensor) -> Tensor:
        """It asks the host nothing, so a graph can hold it."""
        return self._ops.sample(logits, places, self._table, self._ops.cutoff(logits, places, self._table))

    def adjust(self, logits: Tensor, places: Tensor, rows: list[int], longest: int, ancestors: Tensor | None) -> Tensor:
        """With penalties and biases. `rows` has each sample's, and `ancestors` is needed only in trees."""
        if not self._penalized.isdisjoint(rows):
            logits = self._ops.penalize(logits, places, self._table, longest, ancestors)
        if not self._biases.keys().isdisjoint(rows):
            logits = self._ops.bias(logits, places, self._table, self._gather_biases(rows, logits.device))
        return logits

    def draw(
        self,
        logits: Tensor,
        places: Tensor,
        rows: list[int],
        longest: int,
        ancestors: Tensor | None = None,
        masks: Masks | None = None,
    ) -> Tensor:
        ops, scores = self._ops, self.adjust(logits, places, rows, longest, ancestors)
        if masks is not None:
            scores = ops.mask(scores, masks)
        floors = None if self._filtered.isdisjoint(rows) else ops.cutoff(scores, places, self._table)
        return ops.sample(scores, places, self._table, floors)

    def score(self, logits: Tensor, tokens: Tensor, rows: list[int]) -> tuple[list[int], PendingLogprobs] | None:
        """The samples whose requests asked for log-probabilities: their rows, and those."""
        if self.logprob_options.keys().isdisjoint(rows):
            return None
        asking = {sample: row for sample, row in enumerate(rows) if row in self.logprob_options}
        index, gather = upload(np.array(list(asking)), logits.device), self._ops.gather
        options = [self.logprob_options[row] for row in asking.values()]
        return list(asking.values()), score(self._ops, gather(logits, index), gather(tokens, index), options)

    def _gather_biases(self, rows: list[int], device: torch.device) -> Biases:
        biased = {sample: self._biases[row] for sample, row in enumerate(rows) if row in self._biases}
        samples = np.repeat(list(biased), [len(entries) for entries in biased.values()])
        entries = upload(np.vstack([samples, np.concatenate(list(biased.values())).T]), device)
        indices, tokens, until = entries[:3].long()
        return Biases(indices, tokens, until, entries[3].float())
