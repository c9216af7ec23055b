"""What the step loop and its mask workers say to each other. Each order gets one report."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from plait.protocol.request import Budget
from plait.protocol.step import Nodes


class Opening(msgspec.Struct, frozen=True, array_like=True):
    key: int
    grammar: str | None
    budget: Budget | None
    stop_ids: frozenset[int]


class Order(msgspec.Struct, frozen=True, array_like=True):
    opened: list[Opening] = []
    closed: list[int] = []
    seen: list[tuple[list[int], list[list[int]]]] = []  # of each step since the last order: its keys, their tokens
    keys: list[int] = []  # of the sequences that the next step samples; a worker knows some of them
    nodes: Nodes | None = None


class Report(msgspec.Struct, frozen=True, array_like=True):
    compiled: list[int] = []
    failures: dict[int, str] = {}


def mask_views(cells: NDArray[np.int32], samples: int, words: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Of the memory that they share: each sample's mask, by number, and the masks. Mask 0 allows everything."""
    return cells[:samples], cells[samples:].reshape(-1, words)
