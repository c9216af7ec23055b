"""One module a family, with a function `build(kit)`: wiring and tensor names only."""

from importlib import import_module
from typing import Protocol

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


def build_model(kit: Kit) -> Model:
    model: Model = import_module(f"{__name__}.{kit.spec.family}").build(kit)
    return model
