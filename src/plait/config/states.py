"""How a layer remembers. Memory planning and the prefix cache read these declarations and nothing else."""

from collections.abc import Sequence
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


def stored_state(layers: Sequence[Sequence[State]], layer: int) -> Stored:
    """What a layer with one state reads: its own, or its owner's."""
    [state] = layers[layer]
    return stored_state(layers, state.layer) if isinstance(state, SharedFrom) else state


@dataclass(frozen=True)
class DeltaShape:
    """A gated delta rule, some of whose inputs pass through a short convolution first."""

    key_heads: int
    heads: int  # of values and of the state; a multiple of `key_heads`
    key_dim: int
    value_dim: int
    channels: int  # of the convolution
    taps: int

    @property
    def state(self) -> Recurrent:
        """The rule's matrices, and the convolution's last inputs."""
        matrices = Buffer((self.heads, self.value_dim, self.key_dim), "float32")
        return Recurrent((matrices, Buffer((self.taps - 1, self.channels))))
