"""A request as the scheduler follows it."""

import time
from dataclasses import dataclass

import msgspec

from plait.cache.manager import Lease
from plait.protocol.request import FinishReason, Logprob, Output, Request, Rounds


class Sequence:
    """What is known of a request from its arrival to its end. It outlives preemption."""

    def __init__(self, request: Request, arrival: int, drafted: bool) -> None:
        self.request = request
        self.rank: tuple[int, float] = (-request.priority, arrival)  # lower is served first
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


@dataclass(slots=True, eq=False)
class Run:
    """A sequence's stay on the device."""

    sequence: Sequence
    row: int
    lease: Lease
    prefill: int  # tokens that were known when it was admitted
    confirmed: (
        int  # tokens that are sure to be computed: by chunks that are planned, and decodes that the host has seen
    )
    bound: int  # the most that can be computed once all its steps have run
    room: int  # the most tokens that it can have a use for after those steps
    lag: int = 0  # of the confirmed tokens, those that a stateful drafter has not computed
    unfollowed: int = 1  # the most known tokens that it can lack once all steps have run

    def will_share(self, other: Sequence, length: int) -> bool:
        """Whether the rest of its prompt puts the other's first `length` tokens into the cache."""
        if other.namespace is None or other.namespace != self.lease.namespace or length > other.hit_limit:
            return False
        return self.bound < length <= self.prefill and self.sequence.tokens[:length] == other.tokens[:length]
