"""The signature of each op. `plait.ops.reference` defines what they compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from plait.ops.types import Attend, Batch, Biases, Layout, Norm, PagedKV, Shape, Table


class LinearOp(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Ops:
    """A back end. In the sampling ops, `places` is `Batch.places` of the tokens whose logits are given."""

    name: str
    prepare: Callable[[Layout, Table, Shape], Batch]
    gather: Callable[[Tensor, Tensor], Tensor]
    norm: Callable[[Tensor, Norm], Tensor]
    pack: Callable[[Tensor], Tensor]
    linear: LinearOp
    attention: Callable[[Tensor, Batch, PagedKV, Attend], Tensor]
    penalize: Callable[[Tensor, Tensor, Table, int], Tensor]
    bias: Callable[[Tensor, Tensor, Table, Biases], Tensor]
    mask: Callable[[Tensor, Tensor], Tensor]
    cutoff: Callable[[Tensor, Tensor, Table], Tensor]
    sample: Callable[[Tensor, Tensor, Table, Tensor | None], Tensor]
    commit: Callable[[Tensor, Tensor, Table], None]
    logprobs: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
