"""Log-probabilities of given tokens, computed on the device and read on the host a step later."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from plait.ops.interface import Ops
from plait.protocol.request import Logprob, LogprobOptions
from plait.state.transfer import download, upload


@dataclass(frozen=True)
class PendingLogprobs:
    options: Sequence[LogprobOptions]  # for each position
    tokens: Tensor  # [positions]
    values: Tensor  # [positions, 1 + most chosen + most top]
    top_ids: Tensor  # [positions, most top]

    def read(self) -> list[Logprob]:
        first_top = self.values.shape[1] - self.top_ids.shape[1]
        columns = (self.options, self.tokens.tolist(), self.values.tolist(), self.top_ids.tolist())
        return [
            Logprob(
                token,
                values[0],
                top=list(zip(values[first_top:], top_ids[: options.top], strict=False)),
                chosen=list(zip(values[1:], options.token_ids, strict=False)),
            )
            for options, token, values, top_ids in zip(*columns, strict=True)
        ]


def score(ops: Ops, logits: Tensor, tokens: Tensor, options: Sequence[LogprobOptions]) -> PendingLogprobs:
    wanted = np.zeros((len(options), 1 + max(len(asked.token_ids) for asked in options)), np.int64)
    for position, asked in enumerate(options):
        wanted[position, 1 : 1 + len(asked.token_ids)] = asked.token_ids
    ids = upload(wanted, logits.device)
    ids[:, 0] = tokens
    values, top_ids = ops.logprobs(logits, ids, max(asked.top for asked in options))
    return PendingLogprobs(options, download(tokens), download(values), download(top_ids))
