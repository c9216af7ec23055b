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
        self.rank = (-request.priority, arrival)  # lower is served first
        self.tokens = list(request.prompt)
        self.limit = len(request.prompt) + request.max_tokens
        self.finish: FinishReason | None = None
        self.cacheable = not request.whole and request.embeds is None
        self.guided = request.guided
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

    @property
    def solitary(self) -> bool:
        """After a second restart, no other request, no step ahead and no draft may scatter its pages again."""
        return self.restarts > 1

    @property
    def hit_limit(self) -> int:
        """A cache hit must leave the last token to run, and every position whose logits are owed."""
        return self.unscored if self.unscored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    @property
    def due(self) -> bool:
        """Whether its caller wants the new tokens now."""
        request = self.request
        wanted = 1 if self._reported == len(request.prompt) else request.interval
        return request.incremental and len(self.tokens) - self._reported >= wanted

    def append(self, tokens: list[int]) -> int:
        """Adds tokens until one ends the request; returns how many were added."""
        for added, token in enumerate(tokens, 1):
            self.tokens.append(token)
            if token in self.request.stop_ids:
                self.finish = "stop"
            elif len(self.tokens) == self.limit:
                self.finish = "length"
            if self.finish:
                return added
        return len(tokens)

    def count_round(self, proposed: int, accepted: int, added: int) -> None:
        """After `append`. A step that was planned ahead may have had drafts past the limit, which do not count."""
        if self.rounds:
            useful = self.limit - (len(self.tokens) - added) - 1
            self.rounds.count += 1
            self.rounds.proposed += min(proposed, useful)
            self.rounds.accepted += min(accepted, added, useful)

    def report(self) -> Output:
        new = self.tokens[self._reported :]
        output = Output(
            self.request.key,
            new,
            self.logprobs,
            self.prompt_logprobs,
            self.cached_tokens,
            self.preemptions,
            self.finish,
            self.rounds and msgspec.structs.replace(self.rounds),
            self.vector,
            self.waited,
        )
        self._reported, self.logprobs, self.prompt_logprobs = len(self.tokens), [], []
        return output


@dataclass(slots=True, eq=False)
class Run:
    """A sequence's stay on the device."""

    sequence: Sequence
    row: int
    lease: Lease
    prefill: int  # tokens that were known when it was admitted
    confirmed: int  # tokens computed in steps that the host has seen
    bound: int  # the most that can be computed once all its steps have run
    settled: int  # of the confirmed tokens, those that a stateful drafter has computed too
    unfollowed: int = 1  # the most known tokens that it can lack once all steps have run
    steps: int = 0  # planned and not yet seen
    promised: int = 0  # of those, the ones that yield a token

    @property
    def room(self) -> int:
        """The most tokens that it can still have a use for."""
        return self.sequence.limit - len(self.sequence.tokens) - self.promised
