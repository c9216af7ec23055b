"""Counts and times what an engine has served, as its callers saw it."""

import time
from bisect import bisect_left
from collections import Counter

from plait.engine.reply import Reply

# In seconds: 1, 1.5, 2, 3, 5 and 7.5 times each power of ten.
BOUNDS = [round(digit * 10.0**power, 6) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)] + [1000.0]
_RATE_SECONDS = 5


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.sum = 0.0

    def add(self, seconds: float, parts: int = 1) -> None:
        """As so many equal parts."""
        self.counts[bisect_left(BOUNDS, seconds / parts)] += parts
        self.sum += seconds


class Meter:
    """A sample counts as a request."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self.rounds = self.drafts = self.accepted_drafts = 0
        self.endings = Counter(stop=0, length=0, abort=0)
        self.first_token, self.inter_token, self.whole, self.queue = (Histogram() for _ in range(4))
        self._recent: dict[int, int] = {}  # tokens, by the second

    @property
    def accept_length(self) -> float:
        return 1 + self.accepted_drafts / self.rounds if self.rounds else 0.0

    @property
    def throughput(self) -> float:
        now = int(time.monotonic())
        return sum(self._recent.get(second, 0) for second in range(now - _RATE_SECONDS, now)) / _RATE_SECONDS

    def record(self, reply: Reply, tokens_before: int, latency_before: float) -> None:
        """After each of its updates."""
        new, second = len(reply.tokens) - tokens_before, int(time.monotonic())
        if not tokens_before and (new or reply.finish != "abort"):
            self.prompt_tokens += len(reply.request.prompt)
            self.cached_tokens += reply.cached_tokens
            self.queue.add(reply.waited)
            self.first_token.add(reply.latency)
        elif new:
            self.inter_token.add(reply.latency - latency_before, new)
        if second not in self._recent:
            self._recent = {past: n for past, n in list(self._recent.items()) if past >= second - _RATE_SECONDS}
        self._recent[second] = self._recent.get(second, 0) + new
        self.generated_tokens += new

    def end(self, reply: Reply) -> None:
        """One that has not finished was given up by its caller."""
        self.endings[reply.finish or "abort"] += 1
        self.preemptions += reply.preemptions
        if reply.finish in ("stop", "length"):
            self.whole.add(reply.latency)
        if rounds := reply.rounds:
            self.rounds += rounds.count
            self.drafts += rounds.proposed
            self.accepted_drafts += rounds.accepted
