"""The signature of each op. `plait.ops.reference` defines what they compute."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from plait.config.formats import Format
from plait.config.pooling import Mode
from plait.ops.types import (
    Activation,
    Attend,
    Batch,
    Biases,
    Delta,
    Grams,
    Latent,
    LayerNorm,
    Layout,
    Masks,
    Matrix,
    Mixture,
    Norm,
    PagedKV,
    Paths,
    Quantized,
    Shape,
    States,
    Table,
)


class GatherOp(Protocol):
    def __call__(self, table: Matrix, indices: Tensor, scale: float = 1.0) -> Tensor: ...


class NormOp(Protocol):
    def __call__(
        self,
        x: Tensor,
        norm: Norm,
        *,
        gate: Tensor | None = None,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> Tensor: ...


class ActivateOp(Protocol):
    def __call__(self, x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor: ...


class PackOp(Protocol):
    def __call__(
        self, shape: tuple[int, ...], slices: Iterable[Tensor | Quantized], gated: bool, order: Tensor | None = None
    ) -> Matrix: ...


class LinearOp(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gate: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Ops:
    """A back end. In the sampling ops, `places` is `Batch.places` of the tokens whose logits are given."""

    name: str
    # Calls a function that is no op, such as a collective, with the further arguments. It gives a tensor or None.
    # A tape calls it again at this point of every replay.
    pause: Callable[..., Any]
    prepare: Callable[[Layout, Table, Shape], Batch]
    catch_up: Callable[[Layout, Table], tuple[Layout, Tensor]]
    gather: GatherOp
    ngrams: Callable[[Batch, Table, Grams], Tensor]
    situate: Callable[[Tensor, Batch, Table, Tensor, Tensor | None], Tensor]
    norm: NormOp
    layer_norm: Callable[[Tensor, LayerNorm], Tensor]
    activate: ActivateOp
    cap: Callable[[Tensor, float], Tensor]
    quantize: Callable[[Tensor, Format], Quantized]
    pack: PackOp
    linear: LinearOp
    clustered: Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]
    experts: Callable[[Tensor, Tensor, Mixture, Tensor | None], Tensor]
    attention: Callable[[Tensor, tuple[Tensor, Tensor] | None, Batch, PagedKV, Attend], Tensor]
    latent: Callable[[Tensor, Tensor, Batch, PagedKV, Latent], Tensor]
    attend_within: Callable[[Tensor, Batch], Tensor]
    convolve: Callable[[Tensor, Tensor, Batch, States], Tensor]
    delta: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Batch, States, Delta], Tensor]
    pool: Callable[[Tensor, Tensor, tuple[Mode, ...]], Tensor]
    penalize: Callable[[Tensor, Tensor, Table, int, Tensor | None], Tensor]
    bias: Callable[[Tensor, Tensor, Table, Biases], Tensor]
    mask: Callable[[Tensor, Masks], Tensor]
    cutoff: Callable[[Tensor, Tensor, Table], Tensor]
    sample: Callable[[Tensor, Tensor, Table, Tensor | None], Tensor]
    perturb: Callable[[Tensor, Tensor, Table], Tensor]
    commit: Callable[[Tensor, Tensor, Table], None]
    logprobs: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    look_up: Callable[[Tensor, Table, int, range], None]
    accept: Callable[[Tensor, Tensor, Tensor, Table, int], Paths]
    move: Callable[[States, Paths], None]
    fold: Callable[[States, States, Paths], None]
