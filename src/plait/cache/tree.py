"""The prefix tree: a radix tree whose edges are whole pages of tokens."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count

from plait.cache.slabs import NULL_PAGE, SlabPool
from plait.config.memory import PAGE


class Node:
    __slots__ = ("children", "key", "opens_turn", "pages", "parent", "pins")

    def __init__(self, parent: "Node | None", key: Hashable, groups: int) -> None:
        self.parent = parent
        self.key = key
        self.children: dict[Hashable, Node] = {}
        self.pages = [NULL_PAGE] * groups  # for a recurrent group, the snapshot taken after these tokens
        self.pins = 0  # running sequences whose path passes through here
        self.opens_turn = False  # a prompt that began a turn of a conversation could be resumed here


class PrefixTree:
    """Paged state lives as long as its node. Windows and snapshots are extras, which age apart from it."""

    def __init__(self, pool: SlabPool, groups: int) -> None:
        self._pool = pool
        self._groups = groups
        self._root = Node(None, None, groups)
        self._clock = count()
        # Oldest first. A node turns idle before its parent does, so the oldest idle node is always a leaf.
        self._idle: OrderedDict[Node, int] = OrderedDict()
        self._extras: OrderedDict[tuple[Node, int], int] = OrderedDict()

    def match(self, namespace: str, tokens: Sequence[int], limit: int) -> list[Node]:
        """The nodes of the longest stored prefix within the first `limit` tokens."""
        path: list[Node] = []
        node = self._root
        for depth in range(limit // PAGE):
            child = node.children.get(_key(namespace, tokens, depth))
            if child is None:
                break
            path.append(node := child)
        return path

    def extend(self, path: list[Node], namespace: str, tokens: Sequence[int]) -> Node:
        """Adds the next page of `tokens` to a pinned path."""
        parent = path[-1] if path else self._root
        key = _key(namespace, tokens, len(path))
        node = parent.children.get(key)
        if node is None:
            node = parent.children[key] = Node(parent, key, self._groups)
        self.pin(node)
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
                if not node.children and not any(node.pages):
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
        self._pool.uncache(group, node.pages[group])
        node.pages[group] = NULL_PAGE

    def _remove(self, node: Node) -> None:
        assert node.parent is not None and not node.children
        for group, page in enumerate(node.pages):
            if page != NULL_PAGE:
                self._forget(node, group)
        del self._idle[node], node.parent.children[node.key]


def _key(namespace: str, tokens: Sequence[int], depth: int) -> Hashable:
    page = tuple(tokens[depth * PAGE : (depth + 1) * PAGE])
    return page if depth else (namespace, page)
