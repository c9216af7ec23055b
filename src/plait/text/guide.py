"""Where one request stands in its grammar and in its thinking budget, and so which tokens it may take next."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from plait.protocol.masking import Opening
from plait.protocol.request import Budget

SLOW_SECONDS = 0.1  # for one mask, which all requests wait for; a usual one takes a thousandth of that


class _Thinking(NamedTuple):
    """Follows a thought through its tokens' bytes. Immutable, so that each draft has its own."""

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

    def after(self, token: int) -> "_Thinking":
        budget, tail = self.budget, self.tail + self.decode([token])
        if not self.inside:
            return _Thinking(budget, self.decode, budget.opener in tail, self.spent, 0, tail[-len(budget.opener) :])
        if budget.closer in tail:
            return _Thinking(budget, self.decode, False, self.spent)  # a second thought gets only what is left
        closed = self.closed + 1 if token == self.forced else 0
        return _Thinking(budget, self.decode, True, self.spent + 1, closed, tail[-len(budget.closer) :])


class Guide:
    def __init__(self, opening: Opening, matcher: LLMatcher | None, tokenizer: LLTokenizer) -> None:
        self._matcher, self._stop_ids, budget = matcher, opening.stop_ids, opening.budget
        self._thinking = _Thinking(budget, tokenizer.decode_bytes, budget.inside) if budget else None
        self._text_stops = [token for token in self._stop_ids if not tokenizer.is_special_token(token)]
        self._ended = False
        self._slow_masks = 0

    @property
    def error(self) -> str:
        if self._slow_masks > 1:  # the first of a grammar also builds its lexer
            return f"it takes more than {SLOW_SECONDS} seconds for one token"
        return self._matcher.get_error() if self._matcher else ""

    def take(self, tokens: list[int]) -> None:
        for token in tokens:
            self._ended |= token in self._stop_ids
            if self._matcher and not self._ended:
                self._matcher.consume_token(token)
            if self._thinking:
                self._thinking = self._thinking.after(token)

    def fill(self, masks: NDArray[np.int32], tokens: list[int], parents: list[int]) -> list[int]:
        """Writes the masks of a row's root and drafts, and gives the nodes that have one.

        A draft that the grammar bars will never be sampled, so nothing below it needs a mask.
        """
        matcher, filled = self._matcher, []

        def visit(parent: int, thinking: _Thinking | None) -> None:
            if self._write(masks[parent], thinking.forced if thinking else None):
                filled.append(parent)
            for node in range(parent + 1, len(tokens)):
                if parents[node] != parent or tokens[node] in self._stop_ids or self._slow_masks > 1:
                    continue
                if matcher is None or matcher.try_consume_tokens([tokens[node]]):
                    visit(node, thinking.after(tokens[node]) if thinking else None)
                    if matcher:
                        matcher.rollback(1)

        if not self._ended:
            visit(0, self._thinking)
        return filled

    def _write(self, words: NDArray[np.int32], forced: int | None) -> bool:
        """The grammar's mask is narrowed, but never to nothing: a character may have to end before a closer."""
        if matcher := self._matcher:
            began = time.thread_time()
            matcher.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)
            self._slow_masks += time.thread_time() - began > SLOW_SECONDS
        elif forced is None:
            return False
        mask = words.view(np.uint8)
        if forced is not None and (not matcher or mask[forced // 8] >> forced % 8 & 1):
            mask[:], mask[forced // 8] = 0, 1 << forced % 8
        elif matcher and self._text_stops and not matcher.is_accepting():  # llguidance takes them for text
            without = mask.copy()
            for token in self._text_stops:
                without[token // 8] &= 255 ^ 1 << token % 8
            mask[:] = without if without.any() else mask
        return True
