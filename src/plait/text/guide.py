"""Where one request stands in its grammar and in its thinking budget, and so which tokens it may take next."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from plait.protocol.masking import Opening
from plait.protocol.request import Budget


class Sheet:
    """The masks of a step: the one for sample i is row 1 + i."""

    def __init__(self, numbers: NDArray[np.int32], masks: NDArray[np.int32]) -> None:
        self.numbers, self.bytes = numbers.data, masks.view(np.uint8)
        self.address, self.row_bytes = masks.ctypes.data, masks[0].nbytes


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
        self.strikes = 0  # for slow masks

    @property
    def error(self) -> str:
        return self._matcher.get_error() if self._matcher else ""

    def take(self, tokens: list[int]) -> None:
        for token in tokens:
            self._ended |= token in self._stop_ids
            if self._matcher and not self._ended:
                self._matcher.consume_token(token)
            if self._thinking:
                self._thinking = self._thinking.after(token)

    def fill(self, sheet: Sheet, first: int, drafts: tuple[list[int], list[int]] | None) -> None:
        """Writes the masks of a row's root and of its `drafts`: the nodes' tokens and parents."""
        if not self._ended:
            self._write(sheet, first, self._thinking)
            if drafts:
                self._below(sheet, first, *drafts, 0, self._thinking)

    def _below(
        self, sheet: Sheet, first: int, tokens: list[int], parents: list[int], parent: int, thinking: _Thinking | None
    ) -> None:
        """A draft that the grammar bars will never be sampled, so neither it nor its children need a mask."""
        matcher = self._matcher
        for node in range(parent + 1, len(tokens)):
            follows = parents[node] == parent and tokens[node] not in self._stop_ids
            if follows and (matcher is None or matcher.try_consume_tokens([tokens[node]])):
                after = thinking.after(tokens[node]) if thinking else None
                self._write(sheet, first + node, after)
                self._below(sheet, first, tokens, parents, node, after)
                if matcher:
                    matcher.rollback(1)

    def _write(self, sheet: Sheet, sample: int, thinking: _Thinking | None) -> None:
        matcher, forced, row = self._matcher, thinking.forced if thinking else None, 1 + sample
        if matcher:
            matcher.unsafe_compute_mask_ptr(sheet.address + row * sheet.row_bytes, sheet.row_bytes)
        elif forced is None:
            return
        sheet.numbers[sample] = row
        if forced is not None or self._text_stops:
            self._narrow(sheet.bytes[row], forced)

    def _narrow(self, mask: NDArray[np.uint8], forced: int | None) -> None:
        """But never to nothing: a character may have to end before a closer can follow."""
        matcher = self._matcher
        if forced is not None and (not matcher or mask[forced // 8] >> forced % 8 & 1):
            mask[:], mask[forced // 8] = 0, 1 << forced % 8
        elif matcher and not matcher.is_accepting():  # llguidance takes these stops for text
            without = mask.copy()
            for token in self._text_stops:
                without[token // 8] &= 255 ^ 1 << token % 8
            mask[:] = without if without.any() else mask
