"""The arguments that ops share. Integer tensors are int32 unless marked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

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
    followed: Tensor  # of those, the ones that a stateful drafter has computed
    offered: Tensor  # drafts past this many only fill the row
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
    drafts: bool = False  # whether a decode row may have more than one token, or be a part of a tree
    certain: bool = False  # whether such tokens are known after all, so that recurrent state can take them at once
    frozen: bool = False  # whether every token stands where its row's last computed one does

    @property
    def tentative(self) -> bool:
        return self.drafts and not self.certain


@dataclass(frozen=True, eq=False)
class Layout:
    """A step's sequences, as the host describes them.

    A decode row's start counts from its root, the last known token. It is 0, except in a drafter's passes: one that
    catches up starts earlier, and one that continues a tree starts at a later node and takes the root as computed.
    """

    sizes: Tensor  # [3]: sequences; decode and verify rows among them; those rows' tokens
    rows: Tensor  # [sequences]
    starts: Tensor  # [sequences]
    offsets: Tensor  # [sequences + 1]; where each sequence's tokens begin in the step


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's tokens. Padding has row 0, slot 0 and position 0."""

    shape: Shape
    layout: Layout
    ids: Tensor  # [tokens]
    places: Tensor  # [2, tokens]: the row and the rotary position
    slots: Tensor  # [tokens]; index in the sequence's cache, which in a tree differs from the position
    starts: Tensor  # [tokens]; the first slot that its sequence has not yet committed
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
    """One of a recurrent layer's buffers in the arena. A stack of a group's layers has them as its second axis."""

    buffer: Tensor  # [pages, ...]; contiguous within a layer
    table: Tensor  # [rows, pages of a sequence]; a recurrent group's only page is the first
    log: Tensor | None = None  # [rows, nodes, ...]; what tentative tokens would do to it


@dataclass(frozen=True, eq=False)
class Paths:
    """What verification kept of each sequence. One tensor, so that one copy takes it to the host."""

    FIELDS: ClassVar = 5  # the row, the root's slot, the path's length, the drafts offered, the last node's sample

    cells: Tensor  # [sequences, FIELDS + 2 * nodes]: those, the path's nodes, and the token sampled at each

    @property
    def rows(self) -> Tensor:
        return self.cells[:, 0]

    @property
    def offered(self) -> Tensor:
        return self.cells[:, 3]

    @property
    def last_samples(self) -> Tensor:
        return self.cells[:, 4]

    def listed(self) -> Iterator[tuple[int, int, list[int]]]:
        """On the host, each sequence's row, root and nodes."""
        return ((cells[0], cells[1], cells[self.FIELDS :][: cells[2]]) for cells in self.cells.tolist())

    def tokens(self) -> list[list[int]]:
        first = (self.cells.shape[1] + self.FIELDS) // 2
        return [cells[first : first + cells[2]] for cells in self.cells.tolist()]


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
