"""The processes that each hold a share of the model."""

from typing import Protocol

from torch import Tensor


class Ranks(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...

    def reduce(self, part: Tensor) -> Tensor:
        """The sum of every rank's part."""
        ...


class OneRank:
    index = 0
    count = 1

    def reduce(self, part: Tensor) -> Tensor:
        return part
