"""Compiles grammars in threads beside the step loop, and keeps the recent ones."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

_COMPILERS = 4
_REMEMBERED = 32
_LANES = 16
_USES = 256  # of a lane, whose lexer only ever grows


@dataclass(eq=False)
class Lane:
    """One compilation of a grammar. Its matcher's copies share a lexer, and so take turns and fail together."""

    matcher: Future[LLMatcher]
    users: int = 0
    uses_left: int = _USES


class Matchers:
    def __init__(self, tokenizer: LLTokenizer, wake: Callable[[], None]) -> None:
        """`wake` is called from another thread whenever a grammar has been compiled."""
        self.tokenizer, self._wake = tokenizer, wake
        self._pool = ThreadPoolExecutor(_COMPILERS, "plait-grammar")
        self._lanes: Callable[[str], list[Lane]] = lru_cache(_REMEMBERED)(lambda grammar: [])

    def enter(self, grammar: str) -> Lane:
        """The emptiest lane, so that the masks of requests with one grammar can be computed side by side."""
        lanes = self._lanes(grammar)
        lanes[:] = [lane for lane in lanes if lane.uses_left > 0]
        if len(lanes) < _LANES and all(lane.users for lane in lanes):
            lanes.append(Lane(self._pool.submit(LLMatcher, self.tokenizer, grammar, log_level=0)))  # it frees the GIL
            lanes[-1].matcher.add_done_callback(lambda _: self._wake())
        lane = min(lanes, key=lambda lane: lane.users)
        lane.users, lane.uses_left = lane.users + 1, lane.uses_left - 1
        return lane

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
