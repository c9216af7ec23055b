"""Chooses each sequence's next token. A step pays only for what its requests use."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.ops.interface import Ops
from plait.ops.types import Biases, Table
from plait.protocol.request import LogprobOptions, Request
from plait.sampling.logprobs import PendingLogprobs, score
from plait.state.transfer import upload

_ALWAYS = 2**31
_LARGEST_BIAS = 1e30  # still finite in float32 once divided by the lowest temperature


@dataclass(frozen=True)
class Draws:
    tokens: Tensor  # [samples]
    scored_rows: list[int]
    logprobs: PendingLogprobs | None  # of those rows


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
        entries = [(token, _ALWAYS, min(value, _LARGEST_BIAS)) for token, value in params.logit_bias.items()]
        if params.min_new_tokens:
            entries += [(token, params.min_new_tokens, -np.inf) for token in request.stop_ids]
        self._biases.pop(row, None)
        self.logprob_options.pop(row, None)
        if entries:
            self._biases[row] = np.array(entries, np.float64)
        if request.logprobs:
            self.logprob_options[row] = request.logprobs

    def sample(self, logits: Tensor, places: Tensor, rows: list[int], longest: int, masks: Tensor | None) -> Draws:
        ops, table = self._ops, self._table
        scores = logits
        if not self._penalized.isdisjoint(rows):
            scores = ops.penalize(scores, places, table, longest)
        if not self._biases.keys().isdisjoint(rows):
            scores = ops.bias(scores, places, table, self._gather_biases(rows, logits.device))
        if masks is not None:
            scores = ops.mask(scores, masks)
        floors = None if self._filtered.isdisjoint(rows) else ops.cutoff(scores, places, table)
        tokens = ops.sample(scores, places, table, floors)
        ops.commit(tokens, places, table)
        if self.logprob_options.keys().isdisjoint(rows):
            return Draws(tokens, [], None)

        asking = {sample: row for sample, row in enumerate(rows) if row in self.logprob_options}
        index = upload(np.array(list(asking)), logits.device)
        options = [self.logprob_options[row] for row in asking.values()]
        logprobs = score(ops, ops.gather(logits, index), ops.gather(tokens, index), options)
        return Draws(tokens, list(asking.values()), logprobs)

    def _gather_biases(self, rows: list[int], device: torch.device) -> Biases:
        biased = {sample: self._biases[row] for sample, row in enumerate(rows) if row in self._biases}
        samples = np.repeat(list(biased), [len(entries) for entries in biased.values()])
        entries = upload(np.vstack([samples, np.concatenate(list(biased.values())).T]), device)
        indices, tokens, until = entries[:3].long()
        return Biases(indices, tokens, until, entries[3].float())
