"""A request as the scheduler follows it."""

from dataclasses import dataclass

from plait.cache.manager import Lease
from plait.protocol.request import FinishReason, Logprob, Output, Request


class Sequence:
    """What is known of a request from its arrival to its end. It outlives preemption."""

    def __init__(self, request: Request, arrival: int) -> None:
        self.request = request
        self.rank = (-request.priority, arrival)  # lower is served first
        self.tokens = list(request.prompt)
        self.limit = len(request.prompt) + request.max_tokens
        self.finish: FinishReason | None = None
        self.cacheable = not request.whole
        self.cached_tokens = 0
        self.preemptions = 0
        start = request.logprobs.prompt_start if request.logprobs else None
        self.unscored = len(request.prompt) if start is None else start  # the next position whose logits are owed
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self._reported = len(request.prompt)

    @property
    def hit_limit(self) -> int:
        """A cache hit must leave the last token to run, and every position whose logits are owed."""
        return self.unscored if self.unscored < len(self.request.prompt) - 1 else len(self.tokens) - 1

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
    steps: int = 0  # planned and not yet seen
    promised: int = 0  # of those, the ones that yield a token
