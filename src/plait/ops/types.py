"""The arguments that ops share. Integer tensors are int32 unless marked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from plait.config.activation import Activation as Activation
from plait.config.formats import BITS, Code
from plait.config.latent import LatentShape
from plait.config.routing import Routing
from plait.protocol.step import StepPlan

Matrix: TypeAlias = Any  # what a back end's `pack` gave, which only its own ops can read


@dataclass(frozen=True, eq=False)
class Quantized:
    """Rows of weights. Each is its code's number, less its group's zero point, times its scale and its row's factor."""

    ROWWISE: ClassVar = ("codes", "scales", "zeros", "factors", "order")

    codes: Tensor  # [rows, inputs] uint8; with 4 bits half as many, of which the low half comes first
    scales: Tensor  # [rows, groups] float16, or for fp4 float8_e4m3fn
    zeros: Tensor | None  # [rows, groups] uint8, only of integers; None: for those the middle code, 2 ** (bits - 1)
    factors: Tensor  # [rows, 1] float32
    code: Code
    group: int  # neighbouring columns; the last group may have fewer
    inputs: int
    dtype: torch.dtype  # of the numbers that they stand for
    order: Tensor | None = None  # only in the reference's matrices: the order that `pack` was given, for each row

    def __getitem__(self, rows: Any) -> "Quantized":
        own = {name: tensor[rows] for name in self.ROWWISE if (tensor := getattr(self, name)) is not None}
        return replace(self, **own)

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def bits(self) -> int:
        return BITS[self.code]


@dataclass(frozen=True)
class Norm:
    """RMS normalization over the last axis."""

    weight: Tensor  # in the model's type, or float32
    eps: float


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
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
    second_texts: Tensor  # the slot at which the second text of a pair begins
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
    keys: int = 0  # the prompt chunks' sequences are at most this long together
    readers: float = inf  # about how many of the chunks' tokens see each of those keys

    @classmethod
    def of(cls, plan: StepPlan) -> "Shape":
        chunks = list(zip(plan.starts, plan.counts[plan.decodes :], strict=True))
        keys, pairs = sum(map(sum, chunks)), sum(count * (start + count / 2) for start, count in chunks)
        decodes = sum(plan.counts[: plan.decodes])
        return cls(sum(plan.counts), decodes, bool(chunks), plan.depth > 0, keys=keys, readers=pairs / max(keys, 1))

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
class Masks:
    allowed: Tensor  # [masks, at least vocabulary / 32]: bit t % 32 of word t // 32 admits token t
    rows: Tensor  # [at least samples]; the mask of each


@dataclass(frozen=True, eq=False)
class PagedKV:
    """One layer's view of the arena. Unused entries may hold anything, NaN included. Bytes are E4M3 numbers."""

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
    q_norm: Norm | None = None
    k_norm: Norm | None = None  # only with `q_norm`, whose eps it shares
    v_norm: bool = False  # likewise; it has no weight
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads] float32; the score of one more key, whose value is zero
    scales: Tensor | None = None  # [2, kv_heads] float32; with a cache of bytes, what they multiply K and V by


@dataclass(frozen=True, eq=False)
class Latent:
    """What a latent attention layer does between its projections."""

    shape: LatentShape
    attend: Attend  # only its scale, its rotation and the keys' cache scale count
    adjacent: bool  # the pairs that turn are (2j, 2j + 1); they are first sorted into (j, j + reach)
    norm: Norm  # of the latent
    up: Tensor  # [heads, plain_dim + value_dim, rank]; from a latent to a head's key and value


@dataclass(frozen=True, eq=False)
class Router:
    routing: Routing
    weight: Tensor  # [choices, hidden], then a row for the shared gate; in the model's type, or float32
    scales: Tensor  # [choices] float32; of the weights, last of all
    bias: Tensor | None = None  # of the logits
    preferences: Tensor | None = None  # [choices] float32
    norm: Norm | None = None  # if it does not read what the experts read


@dataclass(frozen=True)
class Clamp:
    """A gate g, cut off above `limit`, gives g * sigmoid(slope * g) * (1 + up), with up cut off at both ends."""

    limit: float
    slope: float


@dataclass(frozen=True, eq=False)
class Mixture:
    """Gated MLPs, the routed ones and then the shared ones, and their router."""

    router: Router
    gate_up: Matrix  # [experts, 2 * width, hidden]; the gate's rows come first
    down: Matrix  # [experts, hidden, width]
    gate: Activation | Clamp
    norm: Norm | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Grams:
    """Tables whose rows are found by hashing a token with those before it."""

    tables: tuple[Tensor, ...]  # each [its rows, width]; beside a GPU, they may lie in pinned host memory
    addresses: Tensor  # [tables] int64, as are the two below
    heights: Tensor
    factors: Tensor  # [tables, longest n-gram]; of the token so far back, and 0 past the table's own n
    eos: int  # neither it nor what precedes it counts for a later token
    dtype: torch.dtype  # of the result; a table that is mapped from a file keeps the file's
    scale: float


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

    @property
    def roots(self) -> Tensor:
        return self.cells[:, 1]

    @property
    def samples(self) -> Tensor:
        """[sequences, nodes]; the sample at each node of the path, and past its end the root's."""
        nodes = self.cells[:, self.FIELDS : (self.cells.shape[1] + self.FIELDS) // 2]
        return nodes + (self.last_samples - nodes.amax(1))[:, None]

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
