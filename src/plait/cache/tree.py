"""The prefix tree: a radix tree whose edges are whole pages of tokens."""

import struct
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count

import msgspec

from plait.cache.slabs import SlabPool
from plait.config.memory import PAGE

_EDGE = struct.Struct(f"q{PAGE}i")  # the parent's number, and the tokens


class Node(msgspec.Struct, eq=False, gc=False):
    """It holds nothing that the garbage collector tracks, or a growing tree would set off full collections."""

    number: int
    key: Hashable
    parent: Hashable  # its key
    pages: dict[int, int]  # by group; for a recurrent one, the snapshot taken after these tokens
    pins: int = 1  # running sequences whose path passes through here
    children: int = 0
    opens_turn: bool = False  # a prompt that began a turn of a conversation could be resumed here


class PrefixTree:
    """Paged state lives as long as its node. Windows and snapshots are extras, which age apart from it."""

    def __init__(self, pool: SlabPool) -> None:
        self._pool = pool
        self._clock = count()
        self._root = Node(next(self._clock), None, None, {})
        self._nodes = {self._root.key: self._root}
        # Oldest first. A node turns idle before its parent does, so the oldest idle node is always a leaf.
        self._idle: OrderedDict[Node, int] = OrderedDict()
        self._extras: OrderedDict[tuple[Node, int], int] = OrderedDict()

    def match(self, namespace: str, tokens: Sequence[int], limit: int) -> list[Node]:
        """The nodes of the longest stored prefix within the first `limit` tokens."""
        path: list[Node] = []
        while len(path) < limit // PAGE and (node := self._nodes.get(_next_key(path, namespace, tokens))):
            path.append(node)
        return path

    def extend(self, path: list[Node], namespace: str, tokens: Sequence[int]) -> Node:
        """Adds the next page of `tokens` to a pinned path."""
        key = _next_key(path, namespace, tokens)
        if node := self._nodes.get(key):
            self.pin(node)
        else:
            parent = path[-1] if path else self._root
            parent.children += 1
            node = self._nodes[key] = Node(next(self._clock), key, parent.key, {})
        path.append(node)
        return node

    def pin(self, node: Node) -> None:
        node.pins += 1
        self._idle.pop(node, None)

    def unpin(self, path: list[Node]) -> None:
        now = next(self._clock)
        for node in reversed(path):
            node.pins -= 1
            if node.pins == 0:
                self._idle[node] = now
                if not node.children and not node.pages:
                    self._remove(node)

    def store(self, node: Node, group: int, page: int) -> None:
        node.pages[group] = page
        self._pool.cache(group, page)

    def refresh(self, node: Node, group: int) -> None:
        """Makes an extra the youngest."""
        self._extras[node, group] = next(self._clock)
        self._extras.move_to_end((node, group))

    def evict(self) -> bool:
        """Drops the oldest leaf or extra; False if there is neither."""
        leaf = next(iter(self._idle.items()), None)
        extra = next(iter(self._extras.items()), None)
        if extra is not None and (leaf is None or extra[1] < leaf[1]):
            self._forget(*extra[0])
        elif leaf is not None:
            self._remove(leaf[0])
        return leaf is not None or extra is not None

    def _forget(self, node: Node, group: int) -> None:
        self._extras.pop((node, group), None)
        self._pool.uncache(group, node.pages.pop(group))

    def _remove(self, node: Node) -> None:
        assert not node.children
        for group in list(node.pages):
            self._forget(node, group)
        self._nodes[node.parent].children -= 1
        del self._idle[node], self._nodes[node.key]


def _next_key(path: list[Node], namespace: str, tokens: Sequence[int]) -> Hashable:
    start = len(path) * PAGE
    edge = _EDGE.pack(path[-1].number if path else 0, *tokens[start : start + PAGE])
    return edge if path else (namespace, edge)
