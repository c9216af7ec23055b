"""Finds the first stop to complete in a growing text, and holds back only what could still begin one."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import regex

from plait.protocol.errors import RequestError, shown

_MOST_REPEATS = 2_000  # compiling unrolls counted repeats
_KEPT = 16  # released characters, for anchors such as \b
_SEARCH_SECONDS = 0.1
# Other clients wait while a text is searched, so many slow searches are given up as one very slow one is.
_SAVED_SECONDS, _SECONDS_A_PIECE, _LEAST_A_PIECE = 0.25, 0.002, 0.0002


class Patience:
    """The time that the searches of all of a call's samples may still take."""

    def __init__(self) -> None:
        self.seconds, self.samples = _SAVED_SECONDS, 0

    def gain(self) -> None:
        self.seconds = min(self.seconds + max(_SECONDS_A_PIECE / self.samples, _LEAST_A_PIECE), _SAVED_SECONDS)


@lru_cache(256)  # each prompt of a batch brings them
def compile_stop(pattern: str) -> regex.Pattern:
    if regex.search(r"\(\?[\w^-]*x[\w^-]*[:)]", pattern):  # spaces could hide a count from `_repeats`
        raise RequestError(f"stop_regex {shown(pattern)} uses verbose mode; write it without the x flag.")
    if _repeats(pattern) > _MOST_REPEATS:
        raise RequestError(f"stop_regex {shown(pattern)} repeats more than {_MOST_REPEATS} times; use smaller counts.")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"stop_regex {shown(pattern)} is not a regular expression: {error}.") from None
    if _search(compiled, "", 0):
        raise RequestError(f"stop_regex {shown(pattern)} matches empty text; make it need at least one character.")
    return compiled


def _repeats(pattern: str) -> int:
    """An upper bound, which takes every counted group to enclose all other counts."""
    counts = [(bool(group), max(int(count), 1)) for group, count in regex.findall(r"(\)?)\{(\d+)", pattern)]
    plain = sum(count for group, count in counts if not group)
    return max(plain, 1) * math.prod(count for group, count in counts if group)


class StopFinder:
    def __init__(
        self,
        strings: Sequence[str],
        patterns: Sequence[regex.Pattern],
        keep_stop: bool,
        patience: Patience | None = None,
    ) -> None:
        self.matched: str | None = None
        self._strings, self._patterns, self._keep_stop = strings, patterns, keep_stop
        self._text, self._released = "", 0
        self._looks_behind = any(regex.search(r"\(\?<[=!]", pattern.pattern) for pattern in patterns)
        self._patience = patience or Patience()
        self._patience.samples += 1

    def push(self, piece: str) -> str:
        """The text that can be released. Once `matched` is set, that was the last."""
        searched, self._text = len(self._text), self._text + piece
        self._patience.gain()
        if not (spans := self._spans(searched)):
            return self._release(min(self._possible_starts()))
        end, start = min(spans)
        self.matched = self._text[start:end]
        return self._release(end if self._keep_stop else start)

    def flush(self, piece: str = "") -> str:
        """Releases all that was held, and `piece` unsearched."""
        self._text += piece
        return self._release(len(self._text))

    def _spans(self, searched: int) -> list[tuple[int, int]]:
        """The (end, start) of each stop's first completion."""
        text, spans = self._text, []
        for string in self._strings:
            if (start := text.find(string, self._released)) >= 0:
                spans.append((start + len(string), start))
        for pattern in self._patterns:
            if whole := self._search(pattern, text):
                shorter = (self._search(pattern, text[:end]) for end in range(searched + 1, whole.end()))
                first = next(filter(None, shorter), whole)
                spans.append((first.end(), first.start()))
        return spans

    def _possible_starts(self) -> list[int]:
        text, starts = self._text, [len(self._text)]
        for string in self._strings:
            start = text.find(string[0], max(self._released, len(text) - len(string) + 1))
            while start >= 0 and not string.startswith(text[start:]):
                start = text.find(string[0], start + 1)
            if start >= 0:
                starts.append(start)
        for pattern in self._patterns:
            if partial := self._search(pattern, text, partial=True):
                starts.append(partial.start())
        return starts

    def _search(self, pattern: regex.Pattern, text: str, partial: bool = False) -> regex.Match | None:
        started = time.thread_time()
        match = _search(pattern, text, self._released, partial)
        self._patience.seconds -= min(time.thread_time() - started, _SEARCH_SECONDS)  # any more was garbage collection
        if self._patience.seconds < 0:
            raise _too_slow(pattern)
        return match

    def _release(self, end: int) -> str:
        released = self._text[self._released : end]
        dropped = 0 if self._looks_behind else max(end - _KEPT, 0)  # or adding a piece would copy the whole reply
        self._text, self._released = self._text[dropped:], end - dropped
        return released


def _search(pattern: regex.Pattern, text: str, start: int, partial: bool = False) -> regex.Match | None:
    # The limit counts the processor time of all threads, so a busy model can use up a quick search's first try.
    for _ in range(3):
        with suppress(TimeoutError):
            return pattern.search(text, start, partial=partial, timeout=_SEARCH_SECONDS)
    raise _too_slow(pattern)


def _too_slow(pattern: regex.Pattern) -> RequestError:
    return RequestError(f"stop_regex {shown(pattern.pattern)} takes too long to match; simplify it.")
