"""How a layer remembers. Memory planning and the prefix cache read these declarations and nothing else."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Paged:
    """Something for every token: K and V, or with `planes=1` a latent."""

    heads: int
    head_dim: int
    planes: int = 2


@dataclass(frozen=True)
class Windowed:
    """K and V of the last `window` tokens, the current one included."""

    heads: int
    head_dim: int
    window: int
    planes: int = 2


@dataclass(frozen=True)
class Buffer:
    shape: tuple[int, ...]
    dtype: str | None = None  # None: the model's


@dataclass(frozen=True)
class Recurrent:
    """Buffers of a fixed size for each sequence, zero at its start."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class SharedFrom:
    """Reads the state of an earlier layer and stores nothing."""

    layer: int


Stored = Paged | Windowed | Recurrent
State = Stored | SharedFrom
