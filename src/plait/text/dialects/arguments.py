"""A call's arguments, rewritten as JSON while they arrive. What was sent cannot be revised, so slips are repaired."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from plait.text.dialects.formats import Tags
from plait.text.dialects.scanner import SPACE, Emit, Scanner, Steps, loosely, stops
from plait.text.dialects.schemas import parameter, type_of

NOT_SPACE = re.compile(r"(\S)")
_ITEM, _KEY_END, _WORD_END = re.compile(r"([^\s,])"), re.compile(r'([:,{}\[\]<"\n])'), re.compile(r'([,}\]<"\n])')
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_DEEPEST = 100


def read_object(scanner: Scanner, quote: str, emit: Emit) -> Steps[None]:
    yield from scanner.until(NOT_SPACE)
    if (yield from scanner.peek(r"\{")):
        yield from _value(scanner, quote, emit)
    else:
        emit((yield from scanner.attempt(_stand_in(scanner, quote))) or "{}")


def _stand_in(scanner: Scanner, quote: str) -> Steps[str]:
    """The object that another value stands for, if any. Some models write it in a string, as OpenAI's protocol does."""
    pieces: list[str] = []
    yield from _value(scanner, quote, pieces.append)
    if (written := "".join(pieces)) in ("null", '""', "[]"):
        return "{}"
    with suppress(msgspec.MsgspecError):
        if (inner := _converted(msgspec.json.decode(written, type=str), {"object"})).startswith("{"):
            return inner
    return ""


def read_tags(scanner: Scanner, tags: Tags, schema: Mapping[str, Any], emit: Emit, held: bool) -> Steps[None]:
    """If a grammar `held` the call, no tag is missing, and a value may spell the others."""
    text, other = (loosely(own, key=r'(?P<key>[^<>"\n]{1,256})') for own in (tags.before_text, tags.before_json))
    closer = tags.after.strip()
    end = stops(closer, *(() if held else tags.next_marks), newlines=int(tags.after.startswith("\n")))
    separator = ""
    emit("{")
    while opening := (yield from scanner.take(f"{SPACE}(?:(?P<text>{text})|{other})")):
        emit(f"{separator}{_quoted(opening['key'])}: ")
        separator = ", "
        if tags.before_text.endswith("\n"):
            yield from scanner.take("\n")
        options = parameter(schema, opening["key"])
        types = {own["type"] for own in options}
        tagged_text = text != other and opening["text"]
        if types == {"string"} or (tagged_text and ("string" in types or not types)):
            yield from _raw_string(scanner, end, emit)
        elif held and types and "string" not in types:  # then it is JSON, whose strings may spell the closer
            yield from _value(scanner, "", emit)
        else:
            value = yield from scanner.collect(end)
            emit(_quoted(value) if any(own.get("const") == value for own in options) else _converted(value, types))
        yield from scanner.take(SPACE + re.escape(closer))
    emit("}")


def _value(scanner: Scanner, quote: str, emit: Emit, depth: int = 0) -> Steps[bool]:
    """JSON, also with bare keys and words, Python's quotes and constants, and a format's own `quote`.

    False if it was closed early, at something beyond repair.
    """
    yield from scanner.until(NOT_SPACE)
    if depth < _DEEPEST and (bracket := (yield from scanner.take(r"[{\[]"))):
        return (yield from _items(scanner, quote, bracket[0], emit, depth))
    if not (yield from _string(scanner, quote, emit)):
        emit(_converted((yield from scanner.collect(_WORD_END)).strip() or "null", set()))
    return True


def _items(scanner: Scanner, quote: str, bracket: str, emit: Emit, depth: int) -> Steps[bool]:
    closer, separator, sound = "}" if bracket == "{" else "]", "", True
    start = r"[^}\]<]" + (f"|{re.escape(quote)}" if quote else "")
    emit(bracket)
    while sound and (yield from scanner.until(_ITEM)) and (yield from scanner.peek(start)):
        key = ""
        if bracket == "{" and not (key := (yield from scanner.attempt(_key(scanner, quote)))):
            sound = False
            break
        emit(separator + key)
        separator = ", "
        sound = yield from _value(scanner, quote, emit, depth + 1)
    if sound:
        yield from scanner.take(re.escape(closer))
    emit(closer)
    return sound


def _key(scanner: Scanner, quote: str) -> Steps[str]:
    """With its colon; empty if there is none."""
    pieces: list[str] = []
    if not (yield from _string(scanner, quote, pieces.append)):
        pieces.append(_quoted((yield from scanner.collect(_KEY_END)).strip()))
    return "".join(pieces) + ": " if (yield from scanner.take(SPACE + ":")) else ""


def _string(scanner: Scanner, quote: str, emit: Emit) -> Steps[bool]:
    if quote and (yield from scanner.take(re.escape(quote))):
        yield from _raw_string(scanner, stops(quote), emit)
        yield from scanner.take(re.escape(quote))
        return True
    if not (mark := (yield from scanner.take("[\"']"))):
        return False
    emit('"')
    while (stop := (yield from scanner.until(stops(mark[0], "\\"), lambda text: emit(_escaped(text))))) == "\\":
        if escape := (yield from scanner.take(r"""\\(?:u[0-9a-fA-F]{4}|["'\\/bfnrt])""")):
            emit("'" if escape[0] == "\\'" else escape[0])
        else:
            emit(_escaped(scanner.consume(1)))
    scanner.consume(len(stop))
    emit('"')
    return True


def _raw_string(scanner: Scanner, end: re.Pattern[str], emit: Emit) -> Steps[None]:
    emit('"')
    yield from scanner.until(end, lambda text: emit(_escaped(text)))
    emit('"')


def _converted(text: str, types: set[str]) -> str:
    """As JSON of one of these types, or of any if none is named. What will not convert stays text."""
    word = text.strip()
    if word != "none" or "string" not in types:  # where text is wanted, that is an ordinary word
        word = _WORDS.get(word.lower(), word)
    try:
        kind = type_of(msgspec.json.decode(word))
    except (msgspec.MsgspecError, RecursionError):
        return _from_python(word, types) or _quoted(text)
    fits = kind in types or (kind == "integer" and "number" in types) or (kind == "null" and "string" not in types)
    return word if kind != "string" and (fits or not types) else _quoted(text)


def _from_python(text: str, types: set[str]) -> str:
    """Some templates print earlier lists and objects as Python does, and their models follow."""
    if {"[": "array", "{": "object"}.get(text[:1]) in types:
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            return json.dumps(ast.literal_eval(text), allow_nan=False)
    return ""


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _escaped(text: str) -> str:
    return _quoted(text)[1:-1]
