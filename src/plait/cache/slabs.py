"""Hands out the arena's pages. Slab 0 is never used, so page 0 of every group is a null page."""

from collections import defaultdict

from plait.config.memory import MemoryPlan

NULL_PAGE = 0


class _GroupPages:
    def __init__(self, per_slab: int, page_bytes: int) -> None:
        self.per_slab = per_slab
        self.page_bytes = page_bytes
        self.spare: dict[int, list[int]] = {}  # partly used slab -> its free pages
        self.by_spare: dict[int, set[int]] = defaultdict(set)  # number of free pages -> such slabs
        self.spare_count = 0
        self.users: dict[int, int] = {}  # page -> running sequences that hold it
        self.cached: set[int] = set()  # pages that the prefix tree holds

    def pop_spare(self, slab: int) -> list[int]:
        pages = self.spare.pop(slab, [])
        if pages:
            self.spare_count -= len(pages)
            self.by_spare[len(pages)].remove(slab)
            if not self.by_spare[len(pages)]:
                del self.by_spare[len(pages)]
        return pages

    def put_spare(self, slab: int, pages: list[int]) -> None:
        self.spare[slab] = pages
        self.spare_count += len(pages)
        self.by_spare[len(pages)].add(slab)


class SlabPool:
    """A page is free once no sequence holds it and the tree has let it go; a slab, once all its pages are."""

    def __init__(self, plan: MemoryPlan, slabs: int) -> None:
        self.slabs = slabs
        self.total_bytes = slabs * plan.slab_bytes
        self.held_bytes = 0  # in pages that running sequences hold, and so cannot be evicted
        self._groups = [_GroupPages(group.pages_per_slab, group.page_bytes) for group in plan.groups]
        self._returned: list[int] = []  # reused first, so that a CPU arena is touched no further than needed
        self._touched = 0

    @property
    def free_slabs(self) -> int:
        return self.slabs - self._touched + len(self._returned)

    def can_allocate(self, counts: list[int]) -> bool:
        slabs = 0
        for index, group in enumerate(self._groups):
            if (missing := counts[index] - group.spare_count) > 0:
                slabs -= -missing // group.per_slab
        return slabs <= self.free_slabs

    def allocate(self, index: int, count: int) -> list[int]:
        """Pages for a sequence to hold, from the fullest slabs, so that emptier ones can drain."""
        group = self._groups[index]
        pages: list[int] = []
        while len(pages) < count:
            if group.by_spare:
                slab = next(iter(group.by_spare[min(group.by_spare)]))
                pages += group.pop_spare(slab)
            else:
                slab = self._take_slab()
                pages += range(slab * group.per_slab, (slab + 1) * group.per_slab)
        if len(pages) > count:
            group.put_spare(slab, pages[count:])
            del pages[count:]
        for page in pages:
            group.users[page] = 1
        self.held_bytes += count * group.page_bytes
        return pages

    def hold(self, index: int, page: int) -> None:
        group = self._groups[index]
        users = group.users[page] = group.users.get(page, 0) + 1
        if users == 1:
            self.held_bytes += group.page_bytes

    def drop(self, index: int, *pages: int) -> None:
        group = self._groups[index]
        for page in pages:
            if users := group.users.pop(page) - 1:
                group.users[page] = users
                continue
            self.held_bytes -= group.page_bytes
            if page not in group.cached:
                self._free(group, page)

    def cache(self, index: int, page: int) -> None:
        self._groups[index].cached.add(page)

    def uncache(self, index: int, page: int) -> None:
        group = self._groups[index]
        group.cached.remove(page)
        if page not in group.users:
            self._free(group, page)

    def _take_slab(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._touched += 1
        return self._touched

    def _free(self, group: _GroupPages, page: int) -> None:
        slab = page // group.per_slab
        spare = group.pop_spare(slab)
        spare.append(page)
        if len(spare) == group.per_slab:
            self._returned.append(slab)
        else:
            group.put_spare(slab, spare)
