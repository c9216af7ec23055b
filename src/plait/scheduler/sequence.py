"""A request as the scheduler follows it: from arrival to end, in the queue, and on the device."""

import heapq
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from plait.cache.manager import Lease
from plait.protocol.request import FinishReason, Logprob, Output, Request, Rounds


class Sequence:
    """What is known of a request from its arrival to its end. It outlives preemption."""

    def __init__(self, request: Request, arrival: int, drafted: bool) -> None:
        self.request = request
        self.arrival, self.delay = arrival, 0.0  # as if it had come so many requests later
        self.tokens = list(request.prompt)
        self.limit = len(request.prompt) + request.max_tokens
        self.finish: FinishReason | None = None
        self.cacheable = not request.whole and request.embeds is None
        self.guided, self.stop_ids = request.guided, request.stop_ids
        self.restarts = 0
        self.cached_tokens = 0
        self.preemptions = 0
        self.rounds = Rounds() if drafted else None
        start = request.logprobs.prompt_start if request.logprobs else None
        self.unscored = len(request.prompt) if start is None else start  # the next position whose logits are owed
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.vector = b""
        self.arrived, self.waited = time.monotonic(), 0.0
        self._reported = len(request.prompt)
        self.due = self._reported + 1 if request.incremental else self.limit  # the length at which to report next

    @property
    def rank(self) -> tuple[int, float, int]:
        """Lower is served first. No two are equal."""
        return -self.request.priority, self.arrival + self.delay, self.arrival

    @property
    def solitary(self) -> bool:
        """After a second restart, no other request, no step ahead and no draft may scatter its pages again."""
        return self.restarts > 1

    @property
    def namespace(self) -> str | None:
        return self.request.namespace if self.cacheable else None

    @property
    def hit_limit(self) -> int:
        """A cache hit must leave the last token to run, and every position whose logits are owed."""
        return self.unscored if self.unscored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    def take_round(self, tokens: list[int], proposed: int) -> list[int]:
        """Counts a round, and gives its tokens as far as the request's end. Drafts past the limit do not count."""
        assert self.rounds
        room = self.limit - len(self.tokens)
        stop = next((count for count, token in enumerate(tokens, 1) if token in self.stop_ids), room)
        kept = tokens[: min(stop, room)]
        self.rounds.count += 1
        self.rounds.proposed += min(proposed, room - 1)
        self.rounds.accepted += min(len(tokens) - 1, len(kept), room - 1)
        return kept

    def report(self) -> Output:
        request = self.request
        output = Output(
            request.key,
            self.tokens[self._reported :],
            self.logprobs,
            self.prompt_logprobs,
            self.cached_tokens,
            self.preemptions,
            self.finish,
            self.rounds and msgspec.structs.replace(self.rounds),
            self.vector,
            self.waited,
        )
        self._reported = len(self.tokens)
        self.due = self._reported + request.interval
        if request.logprobs:
            self.logprobs, self.prompt_logprobs = [], []
        return output


class Queue:
    """The sequences that wait. However many they are, adding or removing one costs about the same."""

    def __init__(self) -> None:
        self._ranks = OrderedDict[Sequence, tuple[int, float, int]]()
        self._heap: list[tuple[tuple[int, float, int], Sequence]] = []  # also of some that have left

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Sequence]:
        """In the order in which they were added."""
        return iter(self._ranks)

    @property
    def first(self) -> Sequence:
        while self._heap[0][1] not in self._ranks:
            heapq.heappop(self._heap)
        return self._heap[0][1]

    def add(self, sequence: Sequence) -> None:
        rank = self._ranks[sequence] = sequence.rank
        heapq.heappush(self._heap, (rank, sequence))

    def discard(self, sequence: Sequence) -> None:
        self._ranks.pop(sequence, None)
        if len(self._heap) > 2 * len(self._ranks):  # or the prompts of those that have left would stay in memory
            self._heap = [(rank, waiting) for waiting, rank in self._ranks.items()]
            heapq.heapify(self._heap)


@dataclass(slots=True, eq=False)
class Run:
    """A sequence's stay on the device."""

    sequence: Sequence
    row: int
    lease: Lease
    prefill: int  # tokens that were known when it was admitted
    confirmed: int  # tokens that are sure to be computed: by planned chunks, and decodes that the host has seen
    bound: int  # the most that can be computed once all its steps have run
    room: int  # the most tokens that it can have a use for after those steps
    lag: int = 0  # of the confirmed tokens, those that a stateful drafter has not computed
    unfollowed: int = 1  # the most known tokens that it can lack once all steps have run

    def will_share(self, other: Sequence, length: int) -> bool:
        """Whether the rest of its prompt puts the other's first `length` tokens into the cache."""
        if other.namespace is None or other.namespace != self.lease.namespace or length > other.hit_limit:
            return False
        return self.bound < length <= self.prefill and self.sequence.tokens[:length] == other.tokens[:length]
