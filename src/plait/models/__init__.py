"""One module for a family and its close relatives, with a function `build(kit)`: wiring and tensor names only."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from torch import Tensor

from plait.layers.kit import Kit
from plait.state.context import StepContext


class Model(Protocol):
    unused_tensors: str  # a regular expression for the names that a checkpoint may hold beside the model's

    def embed(self, context: StepContext) -> Tensor:
        """[tokens, hidden]"""
        ...

    def forward(self, x: Tensor, context: StepContext) -> tuple[Tensor, ...]:
        """From embeddings, which it may overwrite, to the last block that stores state: what `finish` needs."""
        ...

    def finish(self, carried: tuple[Tensor, ...], context: StepContext) -> Tensor:
        """Some rows of those, which it may overwrite, to hidden states after the final norm."""
        ...

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary]"""
        ...

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        """From pooled hidden states to embeddings or a classifier's logits, all in float32."""
        ...


class Assistant(Protocol):
    """A drafter that has no embeddings and no state, but reads its target's."""

    unused_tensors: str
    logits: Callable[[Tensor], Tensor]

    def __call__(self, embedded: Tensor, hidden: Tensor, context: StepContext) -> tuple[Tensor, Tensor]:
        """From a token's embedding and the hidden state before it: what `logits` reads, and a guess at the next."""
        ...


def build_model(kit: Kit) -> Any:
    """A `Model`; or if the spec says that it is one, an `Assistant` or a `Predictor`."""
    return import_module(f"{__name__}.{kit.spec.kin.built_as or kit.spec.family}").build(kit)
