"""Which replica gets a request: the one that has seen its conversation, unless that one is overloaded.

A prompt is known by its marks, the hashes of ever longer prefixes of its text, so no tokenizer is needed.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from typing import Any

from plait.server.anthropic.request import BILLING
from plait.server.http import Json

_FIELDS = ("cache_salt", "system", "instructions", "messages", "input", "prompt", "text", "input_ids")
_INNER_FIELDS = ("content", "text", "output")  # not roles, ids or cache_control, which clients move between turns
_CHARACTERS, _TOKENS = 128, 32  # between marks
_MOST_MARKS = 8192  # of one prompt
_FORKS = 2  # a conversation goes on from a mark once, or again after an edit; more do so from a shared prefix
_LOAD_RATIO, _LOAD_SLACK = 1.5, 8


@dataclass
class Ticket:
    """One request, which the relay and the router's thread both hold."""

    marks: Sequence[int] = ()
    replica: str | None = None  # where it was last sent
    choices: int = 1  # the replicas that there were then
    refused_by: set[str | None] = field(default_factory=set)
    done: bool = False


def marks_of(body: Json) -> list[int]:
    pieces = (piece for name in _FIELDS for piece in _pieces(body.get(name)))
    return list(accumulate(map(hash, islice(pieces, _MOST_MARKS)), lambda before, piece: hash((before, piece))))


def _pieces(value: Any) -> Iterator[str]:
    """Whatever is malformed is left for the replica to refuse."""
    match value:
        case str():
            text = BILLING.sub("", value)
            yield from (text[start : start + _CHARACTERS] for start in range(0, len(text), _CHARACTERS))
        case [int(), *_]:
            yield from (str(value[start : start + _TOKENS]) for start in range(0, len(value), _TOKENS))
        case list():
            yield from (piece for item in value for piece in _pieces(item))
        case dict():
            yield from (piece for name in _INNER_FIELDS for piece in _pieces(value.get(name)))


class Placement:
    def __init__(self, capacity: int = 1 << 18, max_running_requests: int | None = None) -> None:
        self._capacity = capacity
        self._slack = min(_LOAD_SLACK, max_running_requests or _LOAD_SLACK)  # so none waits beside an idle replica
        self._seen = OrderedDict[int, tuple[str, int]]()  # by mark: its replica, and the prompts that forked there
        self._open: dict[int, Ticket] = {}
        self._turns, self._clock = dict[str, int](), count(1)  # when each replica last got a new conversation

    def rank(self, ticket: Ticket, replicas: Sequence[str]) -> list[str]:
        """The best first."""
        self._open = {key: other for key, other in self._open.items() if not other.done}
        self._turns = {replica: self._turns.get(replica, 0) for replica in replicas}
        load = Counter(other.replica for other in self._open.values() if other is not ticket)
        ranked = sorted(replicas, key=lambda own: (own in ticket.refused_by, load[own], self._turns[own]))
        holder = self._holder(ticket.marks)
        if holder not in ticket.refused_by and load[holder] < _LOAD_RATIO * load[ranked[0]] + self._slack:
            ranked.sort(key=lambda own: own != holder)
        # It counts from now, or all the requests of a burst would find the same replica idle.
        self._open[id(ticket)], ticket.replica, ticket.choices = ticket, ranked[0], len(ranked)
        if ticket.marks and ranked[0] != holder:
            self._turns[ranked[0]] = next(self._clock)
        self._remember(ticket.marks, ranked[0])
        return ranked

    def _known(self, marks: Sequence[int]) -> int:
        """From the end, since a long conversation's first marks may have been forgotten."""
        return next((length for length in range(len(marks), 0, -1) if marks[length - 1] in self._seen), 0)

    def _holder(self, marks: Sequence[int]) -> str | None:
        if not (known := self._known(marks)):
            return None
        replica, forks = self._seen[marks[known - 1]]
        return replica if known == len(marks) or forks < _FORKS else None

    def _remember(self, marks: Sequence[int], replica: str) -> None:
        if known := self._known(marks):
            _, forks = self._seen.pop(marks[known - 1])
            self._seen[marks[known - 1]] = (replica, forks + (known < len(marks)))
        self._seen.update(dict.fromkeys(marks[known:], (replica, 0)))
        while len(self._seen) > self._capacity:
            self._seen.popitem(last=False)
