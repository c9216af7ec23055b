"""How one arena holds every kind of state.

Layers with the same declaration form a group. A page holds all of its group's layers: for `PAGE` tokens, or for
one sequence if the group is recurrent. The arena is cut into equal slabs, which groups cut into their own pages.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plait.config.states import FP8, Borrowed, Buffer, Paged, Recurrent, SharedFrom, State, Stored, Windowed

PAGE = 16  # tokens
MIN_SNAPSHOT = 256  # tokens; a snapshot costs as much memory as thousands of tokens of KV
ALIGNMENT = 256  # bytes
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, FP8: 1}
_TOLERATED_PADDING = 0.02
_TOKENS_A_STATE = 1024


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def buffers_of(state: Stored) -> tuple[Buffer, ...]:
    """What one layer keeps in one page."""
    if isinstance(state, Recurrent):
        return state.buffers
    return (Buffer((state.planes, state.heads, PAGE, state.head_dim), state.dtype),)


def token_bytes(state: Paged | Windowed, dtype: str) -> int:
    return state.planes * state.heads * state.head_dim * ITEM_BYTES[state.dtype or dtype]


def buffer_bytes(buffer: Buffer, dtype: str) -> int:
    return round_up(math.prod(buffer.shape) * ITEM_BYTES[buffer.dtype or dtype], ALIGNMENT)


@dataclass(frozen=True)
class Group:
    state: Stored
    layers: int  # the target's come first
    layer_bytes: int
    page_bytes: int  # with padding, so that page p begins at p * page_bytes
    pages_per_slab: int


@dataclass(frozen=True)
class Place:
    group: int
    index: int  # among the group's layers


@dataclass(frozen=True)
class MemoryPlan:
    dtype: str
    groups: tuple[Group, ...]
    places: tuple[tuple[Place, ...], ...]  # of each state of each layer
    slab_bytes: int
    drafter_places: tuple[tuple[Place, ...], ...] = ()

    @property
    def for_drafter(self) -> "MemoryPlan":
        return replace(self, places=self.drafter_places)

    def log_bytes(self, rows: int, nodes: int) -> int:
        """What the drafts of recurrent layers take, outside the arena."""
        logged = (
            (group.layers, buffer) for group in self.groups for buffer in buffers_of(group.state) if buffer.logged
        )
        return rows * nodes * sum(n * math.prod(b.logged) * ITEM_BYTES[b.dtype or self.dtype] for n, b in logged)

    @property
    def _slides_only(self) -> bool:
        return not any(isinstance(group.state, Paged) for group in self.groups)

    def pages_needed(self, tokens: int, chunk: int) -> list[int]:
        """The most pages of each group that a sequence of this length holds, computed `chunk` tokens at a time."""
        needs = []
        for group in self.groups:
            match group.state:
                case Paged():
                    needs.append(pages_for(tokens))
                case Windowed(window=window):
                    needs.append(min(pages_for(tokens), pages_for(window) + pages_for(PAGE - 1 + chunk)))
                case Recurrent():
                    needs.append(1)
        return needs

    def sequence_bytes(self, tokens: int) -> int:
        """What a sequence of this length holds while it decodes."""
        needs = self.pages_needed(tokens, 1)
        return sum(pages * group.page_bytes for pages, group in zip(needs, self.groups, strict=True))

    def slabs_needed(self, tokens: int, chunk: int) -> int:
        needs = self.pages_needed(tokens, chunk)
        return sum(-(-pages // group.pages_per_slab) for pages, group in zip(needs, self.groups, strict=True))

    def slabs_to_hold(self, tokens: int, chunk: int) -> int:
        """An arena for `tokens` tokens in all, in which one request of that length fits."""
        # Where every layer slides, no group would otherwise grow with the number asked for.
        return self.slabs_needed(tokens, tokens if self._slides_only else chunk)

    def slabs_to_share(self, tokens: int, rows: int) -> int:
        """Beyond `slabs_to_hold`: windows and recurrent states for the cache, and for several shorter requests."""
        if tokens <= MIN_SNAPSHOT or self._slides_only:
            return 0
        more, slabs = min(2 + tokens // _TOKENS_A_STATE, 3 * rows), 0
        for group in self.groups:
            if isinstance(group.state, Recurrent):
                slabs += -(-more // group.pages_per_slab)
            elif isinstance(group.state, Windowed):
                slabs += -(-pages_for(min(more * group.state.window, tokens)) // group.pages_per_slab)
        return slabs

    def tokens_held(self, slabs: int, chunk: int) -> int:
        """The inverse of `slabs_to_hold`."""
        return bisect_right(range(1, 1 << 40), slabs, key=lambda tokens: self.slabs_to_hold(tokens, chunk))

    def longest_request(self, slabs: int, chunk: int, limit: int) -> int:
        return bisect_right(range(1, limit + 1), slabs, key=lambda tokens: self.slabs_needed(tokens, chunk))


def plan_memory(layers: Sequence[Sequence[State]], dtype: str, drafter: Sequence[Sequence[State]] = ()) -> MemoryPlan:
    members: dict[Stored, int] = {}
    places = _place(layers, members, ())
    drafter_places = _place(drafter, members, places)
    layer_bytes = {state: sum(buffer_bytes(buffer, dtype) for buffer in buffers_of(state)) for state in members}
    slab, counts = _cut_slab([layer_bytes[state] * count for state, count in members.items()])
    groups = (Group(s, members[s], layer_bytes[s], slab // n, n) for s, n in zip(members, counts, strict=True))
    return MemoryPlan(dtype, tuple(groups), places, slab, drafter_places)


def _place(
    layers: Sequence[Sequence[State]], members: dict[Stored, int], target: Sequence[Sequence[Place]]
) -> tuple[tuple[Place, ...], ...]:
    """Adds the layers to their groups, whose sizes `members` counts."""
    places: list[tuple[Place, ...]] = []
    for states in layers:
        placed: list[Place] = []
        for state in states:
            if isinstance(state, SharedFrom | Borrowed):
                placed.append((target if isinstance(state, Borrowed) else places)[state.layer][len(placed)])
            else:
                index = members.setdefault(state, 0)
                placed.append(Place(list(members).index(state), index))
                members[state] += 1
        places.append(tuple(placed))
    return tuple(places)


def _cut_slab(page_sizes: list[int]) -> tuple[int, list[int]]:
    """The smallest slab that wastes little for every page size, and how many pages of each it holds."""
    if not page_sizes:  # an encoder's
        return ALIGNMENT, []
    options = []
    for multiple in range(1, 17):
        target = multiple * max(page_sizes)
        counts = [target // size for size in page_sizes]
        for fewer in range(4):  # a slightly smaller count may have far more factors in common with the others
            rounded = [max(1, count - count % (1 << fewer)) if count >= 64 else count for count in counts]
            slab = round_up(target, math.lcm(*rounded) * ALIGNMENT)
            padding = max(1 - count * size / slab for count, size in zip(rounded, page_sizes, strict=True))
            options.append((max(padding, _TOLERATED_PADDING), slab, rounded))
    _, slab, counts = min(options)
    return slab, counts
