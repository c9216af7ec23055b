"""Where one request stands in its grammar and in its thinking budget."""

from collections.abc import Iterator

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from plait.engine.matchers import Lane
from plait.protocol.request import Request
from plait.text.thinking import Thinking

Visit = tuple["Guide", int, Thinking | None]  # a guide that stands at this sample, and its thought there


class Guide:
    def __init__(self, request: Request, lane: Lane | None, tokenizer: LLTokenizer) -> None:
        self.request, self.lane = request, lane
        self.matcher: LLMatcher | None = None  # until its lane has been compiled
        self.thinking = Thinking(budget, tokenizer.decode_bytes, budget.inside) if (budget := request.budget) else None
        self.text_stops = [token for token in request.stop_ids if not tokenizer.is_special_token(token)]
        self.plain = not (self.thinking or self.text_stops)  # whether the matcher's mask is all there is to it
        self.seen = len(request.prompt)

    def begin(self) -> bool:
        """Whether it can."""
        if self.lane and self.lane.matcher.done():
            self.matcher = self.lane.matcher.result().deep_copy()
        return self.lane is None or self.matcher is not None

    def end(self) -> str:
        """Gives the matcher's error. After one its mask holds only the end tokens, so its request ends at once."""
        error = self.matcher.get_error() if self.matcher else ""
        if self.lane:
            self.lane.users -= 1
            self.lane.uses_left *= not error
        return error

    def amend(self, mask: NDArray[np.uint8], thinking: Thinking | None) -> None:
        """Narrows the grammar's mask, but never to nothing: a character may have to be finished before a closer."""
        forced = thinking.forced if thinking else None
        if forced is not None and mask[forced // 8] >> forced % 8 & 1:
            mask[:], mask[forced // 8] = 0, 1 << forced % 8
        elif self.text_stops and self.matcher and not self.matcher.is_accepting():  # llguidance takes them for text
            without = mask.copy()
            for token in self.text_stops:
                without[token // 8] &= 255 ^ 1 << token % 8
            mask[:] = without if without.any() else mask

    def walk(self, first: int, tokens: list[int], parents: list[int]) -> Iterator[Visit]:
        """Stands at each draft that could be accepted. One that the grammar bars will never be sampled."""
        matcher = self.matcher

        def below(parent: int, thinking: Thinking | None) -> Iterator[Visit]:
            for node in range(parent + 1, len(tokens)):
                if parents[node] != parent or (matcher and matcher.is_stopped()):
                    continue
                if matcher is None or matcher.try_consume_tokens([tokens[node]]):
                    after = thinking.after(tokens[node]) if thinking else None
                    yield self, first + node, after
                    yield from below(node, after)
                    if matcher:
                        matcher.rollback(1)

        return below(0, self.thinking)
