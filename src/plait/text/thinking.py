"""Follows a thought through its tokens' bytes, to close it when its budget is spent."""

from collections.abc import Callable
from typing import NamedTuple

from plait.protocol.request import Budget


class Thinking(NamedTuple):
    """Immutable, so that each draft has its own."""

    budget: Budget
    decode: Callable[[list[int]], bytes]
    inside: bool
    spent: int = 0
    closed: int = 0  # of the closer's tokens, those that have been forced
    tail: bytes = b""

    @property
    def forced(self) -> int | None:
        closing = self.budget.closing
        return closing[self.closed % len(closing)] if self.inside and self.spent >= self.budget.tokens else None

    def after(self, token: int) -> "Thinking":
        budget, tail = self.budget, self.tail + self.decode([token])
        if not self.inside:
            return Thinking(budget, self.decode, budget.opener in tail, self.spent, 0, tail[-len(budget.opener) :])
        if budget.closer in tail:
            return Thinking(budget, self.decode, False, self.spent)  # a second thought gets only what is left
        closed = self.closed + 1 if token == self.forced else 0
        return Thinking(budget, self.decode, True, self.spent + 1, closed, tail[-len(budget.closer) :])
