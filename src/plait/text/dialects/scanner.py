"""Text that arrives in pieces, for parsers written as generators: they yield when they need more of it.

Each step consumes the same text however that was cut, so any parser made of them reads pieces like the whole.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
Emit = Callable[[str], object]

SPACE = r"\s{0,16}"  # bounded, as all of a pattern is: held text is matched again with every piece
pattern = cache(regex.compile)


def loosely(spelling: str, **slots: str) -> str:
    """A regex for a format's spelling, with any spacing. Its `$slots` become the regexes given."""
    words = re.findall(r"\$(?:name|key|id)|\s+|.", spelling.strip())
    return "".join(SPACE if word.isspace() else slots[word[1:]] if word[1:] else re.escape(word) for word in words)


@cache
def stops(*markers: str, newlines: int = 0) -> re.Pattern[str]:
    """Finds a marker with some newlines before it as group 1, or else an end of the text that may become that."""
    if not markers:
        return re.compile("(?!)")
    starts = {marker[:length] for marker in markers for length in range(len(marker))}
    whole, begun = ("|".join(map(re.escape, sorted(own))) for own in (markers, starts))
    first = re.escape("".join(marker[0] for marker in markers) + "\n" * newlines)
    return re.compile(rf"(?=[{first}])(?:(\n{{0,{newlines}}}(?:{whole}))|\n{{0,{newlines}}}(?:{begun})\Z)")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._record: list[str] | None = None  # what the innermost `attempt` has consumed
        self._text, self._at = "", 0
        self._flow: tuple[re.Pattern[str], Emit] | None = None

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def feed(self, text: str) -> bool:
        """Whether the parser must run. Most pieces hold no stop, and go straight to where it sends them."""
        if self._flow and not self._flow[0].search(text):
            self._flow[1](text)
            return False
        self._text, self._at = self._text[self._at :] + text, 0
        return True

    def consume(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += length
        if self._record is not None:
            self._record.append(text)
        return text

    def attempt(self, steps: Steps[Result]) -> Steps[Result]:
        """If their result is empty, all that they consumed is put back."""
        outer, own = self._record, list[str]()
        self._record = own
        result = yield from steps
        self._record = outer
        if not result:
            self._text, self._at = "".join(own) + self._text[self._at :], 0
        elif outer is not None:
            outer += own
        return result

    def peek(self, source: str) -> Steps[regex.Match | None]:
        """The first match wins, so none of the regex's matches may be the beginning of another."""
        while (match := pattern(source).match(self._text, self._at, partial=not self.ended)) and match.partial:
            yield
        return match

    def take(self, source: str) -> Steps[regex.Match | None]:
        if match := (yield from self.peek(source)):
            self.consume(len(match[0]))
        return match

    def until(self, stop: re.Pattern[str], emit: Emit = len) -> Steps[str]:
        """Emits the text before the next stop, which it returns but does not consume; "" at the end."""
        while True:
            match = stop.search(self._text, self._at)
            if length := (match.start() if match else len(self._text)) - self._at:
                emit(self.consume(length))
            if match and match[1]:
                return match[1]
            if self.exhausted:
                return ""
            if self.ended:
                emit(self.consume(1))
            else:
                self._flow = (stop, emit) if not match and self._record is None else None
                yield
                self._flow = None

    def collect(self, stop: re.Pattern[str]) -> Steps[str]:
        pieces: list[str] = []
        yield from self.until(stop, pieces.append)
        return "".join(pieces)
