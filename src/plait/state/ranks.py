"""The processes that each hold a share of the model. All of them make the same calls, in the same order."""

from typing import Protocol

from torch import Tensor


class Ranks(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...

    @property
    def capturable(self) -> bool:
        """Whether a graph can hold the three collectives on tensors."""
        ...

    def reduce(self, part: Tensor) -> Tensor:
        """The sum of every rank's part, which it uses up."""
        ...

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's part, along a new first axis."""
        ...

    def broadcast(self, own: Tensor) -> Tensor:
        """The first rank's, in place of its own."""
        ...

    def least(self, number: int) -> int:
        """Of every rank's. It is for loading, and waits as long as the slowest takes."""
        ...


class _Alone:
    index, count, capturable = 0, 1, True

    def reduce(self, part: Tensor) -> Tensor:
        return part

    def gather(self, part: Tensor) -> Tensor:
        return part[None]

    def broadcast(self, own: Tensor) -> Tensor:
        return own

    def least(self, number: int) -> int:
        return number


ALONE: Ranks = _Alone()
