"""How a layer remembers. Memory planning and the prefix cache read these declarations and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

FP8 = "uint8"  # the type of a cache of E4M3 numbers, since older GPUs and many of torch's operations lack their own


@dataclass(frozen=True)
class Paged:
    """Something for every token: K and V, or with `planes=1` one vector, such as a latent."""

    heads: int
    head_dim: int
    planes: int = 2
    dtype: str | None = None  # None: the model's


@dataclass(frozen=True)
class Windowed:
    """K and V of the last `window` tokens, the current one included."""

    heads: int
    head_dim: int
    window: int
    planes: int = 2
    dtype: str | None = None


@dataclass(frozen=True)
class Buffer:
    shape: tuple[int, ...]
    dtype: str | None = None  # None: the model's
    logged: tuple[int, ...] = ()  # the shape of what a draft leaves beside it, to be folded in if it is accepted
    axis: int = field(default=0, compare=False)  # that ranks divide

    def split(self, ranks: int) -> "Buffer":
        shape = tuple(-(-size // ranks) if axis == self.axis else size for axis, size in enumerate(self.shape))
        return replace(self, shape=shape, logged=self.logged and (-(-self.logged[0] // ranks), *self.logged[1:]))


@dataclass(frozen=True)
class Recurrent:
    """Buffers of a fixed size for each sequence, zero at its start."""

    buffers: tuple[Buffer, ...]

    def split(self, ranks: int) -> "Recurrent":
        return Recurrent(tuple(buffer.split(ranks) for buffer in self.buffers))


@dataclass(frozen=True)
class SharedFrom:
    """Reads the state of an earlier layer and stores nothing."""

    layer: int


Stored = Paged | Windowed | Recurrent


@dataclass(frozen=True)
class Borrowed:
    """A drafter's layer that reads the state of one of its target's, and stores nothing."""

    layer: int
    state: Stored


State = Stored | SharedFrom | Borrowed


def stored_state(layers: Sequence[Sequence[State]], layer: int) -> Stored:
    """What a layer reads: its own state, or its owner's. A layer's blocks are all alike."""
    state = layers[layer][0]
    if isinstance(state, Borrowed):
        return state.state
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
    seeds: int = 0  # hidden units of the network that makes each token's taps; 0 if they are fixed

    @property
    def state(self) -> Recurrent:
        """The rule's matrices and the convolution's last inputs. A draft logs a key, update and decay, and an input."""
        record = (self.key_dim + self.value_dim) // 4 * 4 + 4  # whole vectors of 16 bytes
        matrices = Buffer((self.heads, self.value_dim, self.key_dim), "float32", (self.heads, record))
        return Recurrent((matrices, Buffer((self.taps - 1, self.channels), logged=(self.channels,), axis=1)))


@dataclass(frozen=True)
class GramShape:
    """Tables that an embedding looks up by hashes of the last tokens. They need no state but the token table."""

    heights: tuple[int, ...]  # of each table
    orders: tuple[int, ...]  # the tokens that it hashes
    eos: int
