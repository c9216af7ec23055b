"""What each running sequence holds of the arena, and how that enters and leaves the prefix tree."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from plait.cache.slabs import NULL_PAGE, SlabPool
from plait.cache.tree import Node, PrefixTree
from plait.config.memory import MIN_SNAPSHOT, PAGE, MemoryPlan, pages_for
from plait.config.states import Paged, Recurrent, Windowed
from plait.protocol.request import Request
from plait.protocol.step import PageCopy, PageWrite, StepPlan

_NEAR_THE_END = 2 * PAGE  # a prompt that is repeated whole can always be resumed this close to its end


@dataclass(frozen=True)
class Match:
    path: list[Node]  # as far as every group can resume
    departure: int  # tokens that the tree knew, whether or not they can be resumed from
    extends: bool  # whether those end where a branch of the tree does

    @property
    def length(self) -> int:
        return len(self.path) * PAGE


@dataclass(slots=True)
class Lease:
    """One running sequence's share of the arena."""

    tokens: list[int]  # the sequence's own list, which grows
    namespace: str | None  # None: nothing enters the tree
    path: list[Node]  # pinned
    pages: list[list[int]]  # for each group; one page if it is recurrent
    first: list[int]  # for each group, the first page not yet freed behind the window
    stale: list[int]  # for each group, the first page that the device's table lacks
    capacity: int  # tokens that have pages
    keep: list[int]  # lengths at which to keep windows and snapshots, ascending
    turn: int | None  # the one among those that a later turn may have to go back to
    snapshots: dict[int, dict[int, int]] = field(default_factory=dict)  # length -> group -> page, being taken
    resumed: dict[int, int] = field(default_factory=dict)  # group -> snapshot, held until it has been read
    changed: bool = True  # whether `sync` has work to do
    boundary: int = 0  # `advance` has none short of this length


class CacheManager:
    def __init__(self, plan: MemoryPlan, slabs: int) -> None:
        self.pool = SlabPool(plan, slabs)
        self._plan = plan
        self._tree = PrefixTree(self.pool)
        states = list(enumerate(group.state for group in plan.groups))
        self._paged = [group for group, state in states if isinstance(state, Paged)]
        self._windows = {group: state.window for group, state in states if isinstance(state, Windowed)}
        self._recurrent = [group for group, state in states if isinstance(state, Recurrent)]

    def match(self, namespace: str | None, tokens: list[int], limit: int) -> Match:
        path = [] if namespace is None else self._tree.match(namespace, tokens, limit)
        usable = len(path)
        while usable and (missing := self._missing(path, usable)) is not None:
            usable = missing  # every prefix in between needs that page too
        return Match(path[:usable], len(path) * PAGE, bool(path) and not path[-1].children)

    def has_room(self, match: Match, tokens: int, chunk: int, others: int) -> bool:
        """Whether a prompt should fit once the tree is evicted, with a page each left for others to grow into."""
        shared = sum(node.pins > 0 for node in match.path)
        needed = 0
        for group, pages in enumerate(self._plan.pages_needed(tokens, chunk)):
            if group not in self._recurrent:
                pages += others - (shared if group in self._paged else 0)
            needed += pages * self._plan.groups[group].page_bytes
        return self.pool.held_bytes + needed <= self.pool.total_bytes

    def open(self, match: Match, namespace: str | None, tokens: list[int], request: Request) -> Lease:
        """Takes hold of a match.

        Many templates drop the thoughts since the user's last message when the next one comes. So the state at that
        message is refreshed by each tool call after it, and outlives theirs.
        """
        groups = range(len(self._plan.groups))
        first = [self._window_start(group, match.length) if group in self._windows else 0 for group in groups]
        keep, turn = ([], None) if namespace is None else self._worth_keeping(match, request)
        pages: list[list[int]] = [[] for _ in groups]
        lease = Lease(tokens, namespace, list(match.path), pages, first, list(first), match.length, keep, turn)
        for node in lease.path:
            self._tree.pin(node)
        for group in groups:
            nodes = lease.path[-1:] if group in self._recurrent else lease.path[first[group] :]
            for node in nodes:
                self.pool.hold(group, node.pages[group])
            if group not in self._recurrent:
                lease.pages[group] = [NULL_PAGE] * first[group] + [node.pages[group] for node in nodes]
            elif nodes:
                lease.resumed[group] = nodes[0].pages[group]
        if lease.path and (self._windows or self._recurrent):
            resumed = len(lease.path)
            opened = next((depth for depth in range(resumed, 0, -1) if lease.path[depth - 1].opens_turn), resumed)
            self._refresh(lease.path, resumed)
            if opened < resumed:
                self._refresh(lease.path, opened)
        return lease

    def chunk_end(self, lease: Lease, start: int, end: int) -> int:
        """Where a chunk from `start` must stop: at `end`, or earlier for a snapshot."""
        return min([end, *(point for point in lease.keep if point > start)]) if self._recurrent else end

    def reserve(self, lease: Lease, length: int, plan: StepPlan) -> bool:
        """Gives the sequence pages for `length` tokens in every group, or in none."""
        if length <= lease.capacity:
            return True
        wanted = pages_for(length)
        counts = [wanted - lease.capacity // PAGE] * len(lease.pages)
        for group in self._recurrent:
            counts[group] = 1 - len(lease.pages[group])
        if not self._make_room(counts):
            return False
        for group, count in enumerate(counts):
            lease.pages[group] += self.pool.allocate(group, count)
            if count and group in self._recurrent:
                plan.loads.append(PageCopy(group, lease.resumed.get(group), lease.pages[group][0]))
        lease.capacity, lease.changed = wanted * PAGE, True
        return True

    def trim(self, lease: Lease, length: int) -> None:
        """Takes back the pages past `length` tokens. No step that uses them may still be running."""
        kept = pages_for(length)
        for group in (*self._paged, *self._windows):
            while len(lease.pages[group]) > kept:
                self.pool.drop(group, lease.pages[group].pop())
            lease.stale[group] = min(lease.stale[group], kept)
        lease.capacity = kept * PAGE

    def snapshot(self, lease: Lease, length: int, plan: StepPlan) -> None:
        """Has the step that ends at `length` save the recurrent state, if that is wanted and memory allows."""
        counts = [int(group in self._recurrent) for group in range(len(lease.pages))]
        if self._recurrent and length in lease.keep and self._make_room(counts):
            taken = lease.snapshots[length] = {group: self.pool.allocate(group, 1)[0] for group in self._recurrent}
            plan.saves += [PageCopy(group, lease.pages[group][0], page) for group, page in taken.items()]

    def sync(self, lease: Lease, row: int, plan: StepPlan) -> None:
        """Has the step bring the row's page tables up to date."""
        for group, pages in enumerate(lease.pages):
            if (start := lease.stale[group]) < len(pages):
                plan.pages.append(PageWrite(group, row, start, pages[start:]))
                lease.stale[group] = len(pages)
        lease.changed = False

    def advance(self, lease: Lease, confirmed: int) -> None:
        """Shares the full pages among the first `confirmed` tokens, and frees what lies behind the windows."""
        self._drop_all(lease.resumed)
        while lease.namespace is not None and len(lease.path) < confirmed // PAGE:
            node = self._tree.extend(lease.path, lease.namespace, lease.tokens)
            for group in self._paged:
                self._share(lease, node, group)
        while lease.keep and lease.keep[0] <= confirmed:
            self._keep(lease, lease.keep.pop(0))
        for group in self._windows:
            start = self._window_start(group, confirmed)
            self.pool.drop(group, *lease.pages[group][lease.first[group] : start])
            lease.first[group] = start
        lease.boundary = confirmed // PAGE * PAGE + PAGE

    def close(self, lease: Lease) -> None:
        """Ends a lease. No step that uses it may still be running."""
        self._keep(lease, len(lease.path) * PAGE)
        self._drop_all(lease.resumed)
        for group, pages in enumerate(lease.pages):
            self.pool.drop(group, *pages[lease.first[group] :])
        self._tree.unpin(lease.path)

    def flush(self) -> None:
        while self._tree.evict():
            pass

    def _worth_keeping(self, match: Match, request: Request) -> tuple[list[int], int | None]:
        """A lease's `keep` and `turn`. Without roles to go by, a prompt opens a turn unless it extends a leaf."""
        last = len(request.prompt) - 1
        repeated = min(request.reusable or last, last) // PAGE * PAGE
        points = {match.departure, repeated, last // PAGE * PAGE if last - repeated >= _NEAR_THE_END else 0}
        shortest = max(match.length + 1, MIN_SNAPSHOT if self._recurrent else 0)
        opens_turn = not match.extends if request.opens_turn is None else request.opens_turn
        return sorted(point for point in points if point >= shortest), repeated if opens_turn else None

    def _window_start(self, group: int, length: int) -> int:
        """The first page to hold at this length: a whole window before its last page boundary, to resume from."""
        return max(0, length // PAGE * PAGE - self._windows[group]) // PAGE

    def _make_room(self, counts: list[int]) -> bool:
        while not self.pool.can_allocate(counts):
            if not self._tree.evict():
                return False
        return True

    def _share(self, lease: Lease, node: Node, group: int) -> None:
        index = len(lease.path) - 1
        own, stored = lease.pages[group][index], node.pages.get(group)
        if stored is None:
            self._tree.store(node, group, own)
            return
        # Another sequence computed these tokens too. A step under way may still read the page given up here,
        # but its next owner writes in a later step.
        self.pool.hold(group, stored)
        self.pool.drop(group, own)
        lease.pages[group][index] = stored
        lease.stale[group] = min(lease.stale[group], index)
        lease.changed = True

    def _keep(self, lease: Lease, length: int) -> None:
        """Lets later requests resume at this page boundary."""
        snapshot = lease.snapshots.pop(length, {})
        if length == 0 or len(snapshot) < len(self._recurrent):
            return
        depth = length // PAGE
        for index, group in self._extras(depth):
            if group not in lease.path[index].pages:
                self._tree.store(lease.path[index], group, snapshot.get(group) or lease.pages[group][index])
        lease.path[depth - 1].opens_turn |= length == lease.turn
        self._refresh(lease.path, depth)
        self._drop_all(snapshot)

    def _extras(self, depth: int) -> Iterator[tuple[int, int]]:
        """What resuming after so many pages needs beside paged state, as indices into a path and groups."""
        for group in self._recurrent:
            yield depth - 1, group
        for group in self._windows:
            yield from ((index, group) for index in reversed(range(self._window_start(group, depth * PAGE), depth)))

    def _missing(self, path: list[Node], depth: int) -> int | None:
        """The index of a node that lacks what resuming after so many pages needs."""
        return next((index for index, group in self._extras(depth) if group not in path[index].pages), None)

    def _refresh(self, path: list[Node], depth: int) -> None:
        for index, group in self._extras(depth):
            if group in path[index].pages:
                self._tree.refresh(path[index], group)

    def _drop_all(self, pages: dict[int, int]) -> None:
        while pages:
            self.pool.drop(*pages.popitem())
