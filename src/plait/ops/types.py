"""The arguments that ops share. Integer tensors are int32 unless marked."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Activation = Literal["silu", "gelu", "sigmoid"]  # gelu in its tanh form


@dataclass(frozen=True)
class Norm:
    """RMS normalization over the last axis."""

    weight: Tensor  # in the model's type, or float32
    eps: float


@dataclass(frozen=True, eq=False)
class Table:
    """What the device knows of each running request. Row 0 belongs to padding."""

    tokens: Tensor  # [rows, capacity]; drafts follow the known tokens
    parents: Tensor  # [rows, nodes]; the earlier node that each node of a verify row follows; node 0 is the root
    lengths: Tensor  # [rows]; known tokens, the last of them not yet computed
    prompt_lengths: Tensor
    seed_low: Tensor
    seed_high: Tensor
    top_k: Tensor  # 0: all
    temperature: Tensor  # float32, as are all below; 0: greedy
    top_p: Tensor
    min_p: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    repetition_penalty: Tensor


@dataclass(frozen=True)
class Shape:
    """All that the host may know of a step when it launches kernels. Steps of one shape share a graph."""

    tokens: int  # with padding
    decodes: int  # at most this many of them belong to decode and verify rows
    prompts: bool  # whether prompt chunks may follow those
    drafts: bool = False  # whether a decode row may have more than one token


@dataclass(frozen=True, eq=False)
class Layout:
    """A step's sequences, as the host describes them."""

    sizes: Tensor  # [3]: sequences; decode and verify rows among them; those rows' tokens
    rows: Tensor  # [sequences]
    starts: Tensor  # [sequences]; set only for prompt chunks
    offsets: Tensor  # [sequences + 1]; where each sequence's tokens begin in the step


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's tokens. Padding has row 0, slot 0 and position 0."""

    shape: Shape
    layout: Layout
    ids: Tensor  # [tokens]
    places: Tensor  # [2, tokens]: the row and the rotary position
    slots: Tensor  # [tokens]; index in the sequence's cache, which in a tree differs from the position
    starts: Tensor  # [tokens]; the slot of its sequence's first token in this step
    ancestors: Tensor  # [tokens] int64; in a verify row, bit j is set if slot start + j is the token or an ancestor


@dataclass(frozen=True, eq=False)
class PagedKV:
    """One layer's view of the arena. Unused entries may hold anything, NaN included."""

    keys: Tensor  # [pages, kv_heads, PAGE, head_dim]; contiguous within a page
    values: Tensor
    table: Tensor  # [rows, pages of a sequence]


@dataclass(frozen=True, eq=False)
class Attend:
    """What an attention layer does, apart from its projections."""

    scale: float
    rotary: Tensor  # [positions, 2 * pairs] float32: the cosine of each pair (j, j + reach) that turns, then the sines
    reach: int
    window: int | None = None  # keys that a query sees, its own included
    causal: bool = True  # if not, a prompt's tokens see to the end of their chunk
    q_norm: Norm | None = None
    k_norm: Norm | None = None  # only with `q_norm`, whose eps it shares
    v_norm: bool = False  # likewise; it has no weight
    cap: float | None = None  # scores become cap * tanh(score / cap)


@dataclass(frozen=True, eq=False)
class States:
    """One of a recurrent layer's buffers in the arena."""

    buffer: Tensor  # [pages, ...]; contiguous within a page
    table: Tensor  # [rows, any]; a row's page is its first entry


@dataclass(frozen=True, eq=False)
class Delta:
    """How fast each head of a gated delta rule forgets."""

    log_rate: Tensor  # [heads] float32
    bias: Tensor


@dataclass(frozen=True, eq=False)
class Biases:
    """Additions to single logits. Each applies while its request has fewer output tokens than `until`."""

    samples: Tensor  # [entries] int64
    tokens: Tensor  # [entries] int64
    until: Tensor  # [entries] int64
    values: Tensor  # [entries] float32
