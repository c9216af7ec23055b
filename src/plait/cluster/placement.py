"""Which replica gets a request: the one that has seen its conversation, unless that one is overloaded.

A prompt is known by its marks, the hashes of ever longer prefixes of its text, so no tokenizer is needed.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from plait.server.anthropic.request import BILLING
from plait.server.http import Json

_FIELDS = ("cache_salt", "system", "instructions", "messages", "input", "prompt", "text", "input_ids")
_INNER_FIELDS = ("content", "text", "output")  # not roles, ids or cache_control, which clients move between turns
_CHARACTERS, _TOKENS = 128, 32  # between marks
_LONGEST_PIECE = 8 * _TOKENS  # in characters, for ids of six digits
_MOST_MARKS = 8192  # of one prompt
_FORKS = 2  # a conversation goes on from a mark once, or again after an edit; more do so from a shared prefix
_LOAD_RATIO, _LOAD_SLACK = 1.5, 8


class Mark(NamedTuple):
    key: int  # the hash of the prompt up to the end of this piece
    piece: str


@dataclass
class Ticket:
    """One request, which the relay and the router's thread both hold."""

    marks: Sequence[Mark] = ()
    replica: str | None = None  # where it was last sent
    choices: int = 1  # the replicas that there were then
    refused_by: set[str | None] = field(default_factory=set)
    done: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A replica has the prompt already."""
        return vars(self) | {"marks": ()}


def marks_of(body: Json) -> list[Mark]:
    pieces = (piece for name in _FIELDS for piece in _pieces(body.get(name)))
    key = 0
    return [Mark(key := hash((key, piece)), piece) for piece in islice(pieces, _MOST_MARKS)]


def _pieces(value: Any) -> Iterator[str]:
    """Whatever is malformed is left for the replica to refuse."""
    match value:
        case str():
            text = BILLING.sub("", value)
            yield from (text[start : start + _CHARACTERS] for start in range(0, len(text), _CHARACTERS))
        case [int(), *_]:
            # Without brackets, so that a piece begins with the shorter one that it has grown from.
            yield from (str(value[start : start + _TOKENS])[1:-1] + "," for start in range(0, len(value), _TOKENS))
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
        known, keys = self._known(ticket.marks)
        holder = self._holder(known, keys)
        if holder not in ticket.refused_by and load[holder] < _LOAD_RATIO * load[ranked[0]] + self._slack:
            ranked.sort(key=lambda own: own != holder)
        # It counts from now, or all the requests of a burst would find the same replica idle.
        self._open[id(ticket)], ticket.replica, ticket.choices = ticket, ranked[0], len(ranked)
        if ticket.marks and ranked[0] != holder:
            self._turns[ranked[0]] = next(self._clock)
        self._remember(known, keys, ranked[0])
        return ranked

    def _known(self, marks: Sequence[Mark]) -> tuple[int, list[int]]:
        """How many of the prompt's keys lead up to the last that has been seen, and all of them."""
        keys = [mark.key for mark in marks]
        # From the end, since a long conversation's first marks may have been forgotten.
        known = next((length for length in range(len(keys), 0, -1) if keys[length - 1] in self._seen), 0)
        if known < len(keys):
            # If an earlier prompt ended within the next piece, this one goes on from there and has not branched.
            before, piece = keys[known - 1] if known else 0, marks[known].piece[:_LONGEST_PIECE]
            for length in range(len(piece), 0, -1):
                if (end := hash((before, piece[:length]))) in self._seen:
                    return known + 1, [*keys[:known], end, *keys[known:]]
        return known, keys

    def _holder(self, known: int, keys: list[int]) -> str | None:
        if not known:
            return None
        replica, forks = self._seen[keys[known - 1]]
        return replica if known == len(keys) or forks < _FORKS else None

    def _remember(self, known: int, keys: list[int], replica: str) -> None:
        if known > 1 and keys[known - 2] in self._seen:  # a partial piece is found only through the one before
            self._seen.move_to_end(keys[known - 2])
        if known:
            _, forks = self._seen.pop(keys[known - 1])
            self._seen[keys[known - 1]] = (replica, forks + (known < len(keys)))
        self._seen.update(dict.fromkeys(keys[known:], (replica, 0)))
        while len(self._seen) > self._capacity:
            self._seen.popitem(last=False)
