"""Reads one reply, as it grows, into thoughts, text and calls."""

import re
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

from plait.text.dialects.arguments import NOT_SPACE, read_object, read_tags
from plait.text.dialects.formats import NAME, CallFormat, ThoughtFormat
from plait.text.dialects.scanner import SPACE, Emit, Scanner, Steps, loosely, stops
from plait.text.parts import Kind, Part
from plait.text.tools import Tools

Start = Literal["thought", "open", "answer"]  # where a prompt ends: inside a thought, before one, or past it

_NOT_NEWLINE = re.compile(r"([^\n])")
_NAMED = rf"(?P<name>{NAME})(?=[^\w.:/-])"
_QUOTE = "[\"']"  # Hermes 2 writes Python's
_NAME_MEMBER = f"{SPACE}{_QUOTE}name{_QUOTE}{SPACE}:{SPACE}{_QUOTE}{_NAMED}{_QUOTE}{SPACE}"
_ARGUMENTS_KEY = f"{SPACE}{_QUOTE}(?:arguments|parameters){_QUOTE}{SPACE}:"
_OTHER_MEMBER = rf'{SPACE}"(?:type|id)"{SPACE}:{SPACE}"[\w-]{{0,64}}"{SPACE}'


@dataclass(frozen=True)
class Dialect:
    """What the reply to one prompt may hold."""

    thoughts: ThoughtFormat | None
    start: Start
    separate: bool  # whether a thought is told from text
    calls: CallFormat | None
    tools: Tools
    hidden: tuple[str, ...]  # special tokens, which reach the reader but never the client


class Reader:
    def __init__(self, dialect: Dialect, bound: bool) -> None:
        self.thinking = bool(dialect.thoughts) and dialect.start == "thought"
        self.may_think = bool(dialect.thoughts) and dialect.start != "answer"
        self._dialect, self._bound = dialect, bound and not dialect.tools.required
        self._triggers = _patterns(dialect.calls).triggers if dialect.calls and not dialect.calls.needs else ()
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._called = self._complete = False
        self._framing = False  # whether all that is held is a piece of a call or of a header
        self._steps = self._read()
        next(self._steps)

    def push(self, text: str) -> list[Part]:
        if self._scanner.feed(text):
            next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, complete: bool) -> list[Part]:
        """Releases what was held. The arguments of a call that was cut stay open, so that nobody can run it."""
        if self._framing and not complete:
            return []
        self._scanner.ended, self._complete = True, complete
        next(self._steps, None)
        return self.push("")

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _read(self) -> Steps[None]:
        thoughts, take = self._dialect.thoughts, self._scanner.take
        may_open = self.may_think and thoughts and not thoughts.channels
        if thoughts and self.thinking:
            yield from self._thought(thoughts, "")
        elif thoughts and may_open and (opening := (yield from take(SPACE + re.escape(thoughts.opener)))):
            yield from self._thought(thoughts, opening[0])
        if thoughts and thoughts.channels:
            while not self._scanner.exhausted:
                yield from self._message(thoughts, thoughts.channels.header)
        else:
            self.may_think = False
            yield from self._answer()

    def _message(self, thoughts: ThoughtFormat, header: str) -> Steps[None]:
        calls, self._framing = self._dialect.calls, True
        found = yield from self._scanner.take(header)
        if found and found["name"] and calls:
            yield from self._call(calls, found["name"])
            yield from self._scanner.until(NOT_SPACE)
            return
        self._framing = False
        if found and found["thought"] and self.may_think:
            yield from self._thought(thoughts, thoughts.opener)
        else:
            self.may_think &= bool(found and not found["answer"])
            yield from self._answer(thoughts.closer)

    def _thought(self, thoughts: ThoughtFormat, opening: str) -> Steps[None]:
        scanner, separate, hidden = self._scanner, self._dialect.separate, self._dialect.hidden
        emit = partial(self._emit, "thought" if separate else "text")
        # A client that wants the thought in its text still needs to see where it ends.
        special = self._visible(thoughts.closer) != thoughts.closer
        self.thinking = True
        if separate:
            yield from scanner.until(_NOT_NEWLINE)
        else:
            emit("<think>" if special and opening else opening)
        calls, ends = self._dialect.calls, stops(thoughts.closer, *hidden, *self._triggers, newlines=2 * separate)
        while (stop := (yield from scanner.until(ends, emit))) and not stop.endswith(thoughts.closer):
            if calls and stop.lstrip() in self._triggers and (yield from scanner.peek(_patterns(calls).header)):
                # Only a draft if the thought closes. But a model may forget to close it before a call that it means.
                held, stop = (yield from scanner.collect(stops(thoughts.closer, newlines=2 * separate))), ""
                if scanner.exhausted and self._complete:
                    scanner.feed(held)
                    break
                emit(self._visible(held))
            else:
                emit(self._visible(scanner.consume(len(stop))))
        scanner.consume(len(stop))
        self.thinking, self.may_think = False, bool(thoughts.channels)
        if separate:
            yield from scanner.until(_NOT_NEWLINE)
        else:
            emit("</think>" if special and stop else stop)

    def _answer(self, *ends: str) -> Steps[None]:
        scanner, calls, emit = self._scanner, self._dialect.calls, partial(self._emit, "text")
        if calls and (calls.bare or self._bound):
            yield from self._calls(calls)
        if self._bound and not self._called:  # its grammar bars the markers' tokens, so their text is only text
            yield from scanner.until(stops(), emit)
        markers = stops(*self._triggers, *ends, *self._dialect.hidden, newlines=2 * bool(self._triggers))
        while stop := (yield from scanner.until(markers, emit)):
            if not (calls and stop.lstrip() in self._triggers and (yield from self._calls(calls))):
                text = scanner.consume(len(stop))
                if stop.lstrip() in ends:
                    return
                emit(self._visible(text))

    def _calls(self, calls: CallFormat) -> Steps[bool]:
        """Whether it consumed anything."""
        scanner, patterns, consumed = self._scanner, _patterns(calls), False
        while header := (yield from scanner.peek(patterns.header)):
            found = header.groupdict()
            unmarked = calls.lead and not found["lead"] and not self._called
            doubtful = self._bound or found["name"] not in self._dialect.tools.schemas
            if (unmarked and (doubtful or not found["key"])) or (found.get("slip") and doubtful):
                break  # it is an answer, in JSON or in XML
            if found["name"] is None:
                if not (yield from scanner.attempt(self._name_last(header[0]))):
                    break
            else:
                scanner.consume(len(header[0]))
                yield from self._call(calls, found["name"], empty=bool(found.get("empty")))
            consumed = True
            while (yield from scanner.until(NOT_SPACE)) and (yield from scanner.take(patterns.ending)):
                pass
        self._framing = False
        return consumed

    def _name_last(self, header: str) -> Steps[bool]:
        """A JSON call whose arguments come first. They wait for the name, and without one all of it is text."""
        scanner, pieces, self._framing = self._scanner, list[str](), False
        scanner.consume(len(header))
        yield from read_object(scanner, "", pieces.append)
        if named := (yield from scanner.take(f"{SPACE},{_NAME_MEMBER}[,}}]")):
            self._open_call(named["name"])("".join(pieces))
        return bool(named)

    def _open_call(self, name: str) -> Emit:
        """Returns where its arguments go."""
        wanted = self._dialect.tools.parallel or not self._called
        self._called = self._framing = True
        self._emit("call", name if wanted else "")
        return partial(self._emit, "arguments") if wanted else len

    def _call(self, calls: CallFormat, name: str, empty: bool = False) -> Steps[None]:
        """What follows its header."""
        emit, tools = self._open_call(name), self._dialect.tools
        if empty:
            emit("{}")
        elif calls.tags:
            held = self._bound or tools.required
            yield from read_tags(self._scanner, calls.tags, tools.schemas.get(name, {}), emit, held)
        else:
            yield from read_object(self._scanner, calls.quote, emit)

    def _visible(self, text: str) -> str:
        for token in self._dialect.hidden:
            text = text.replace(token, "")
        return text


@dataclass(frozen=True)
class _Patterns:
    triggers: tuple[str, ...]  # the markers at which to look for a header
    header: str  # all of a call that comes before its arguments
    ending: str  # any one of the marks after them; models drop some, and repeat others


@cache
def _patterns(calls: CallFormat) -> _Patterns:
    heads, tails = zip(*(spelling.split("$arguments") for spelling in calls.spellings), strict=True)
    opener, envelope, _ = heads[0].partition('{"name"')
    marks = f"{tails[0]} {calls.separator or ''} {calls.end} }}".split()
    if envelope:
        named = f"{_NAME_MEMBER}(?:(?P<empty>}})|,(?P<key>{_ARGUMENTS_KEY}))"
        # The first Qwen2.5 templates showed the opening brace twice, and their models copy that.
        head = rf"{loosely(opener)}{SPACE}\{{\{{?(?:{_OTHER_MEMBER},){{0,2}}(?:{named}|{_ARGUMENTS_KEY})"
        ending = "|".join([",", _OTHER_MEMBER.removesuffix(SPACE), *map(re.escape, marks)])
    else:
        head = "|".join(loosely(own, name=SPACE + _NAMED, id=r"\w{1,64}") for own in heads)
        head += f"|(?P<slip>{loosely(calls.slip, name=_NAMED)})" * bool(calls.slip)
        ending = "|".join(map(re.escape, marks))
    triggers = tuple(re.split(r"(?<=[>\]=])", own)[0] for own in (calls.lead or opener, calls.slip) if own)
    return _Patterns(triggers, f"{SPACE}(?P<lead>{loosely(calls.lead)}{SPACE})?(?:{head})", ending)
