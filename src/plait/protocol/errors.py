"""Errors whose message is meant for the user: one sentence with the cause and the way out."""

import difflib
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

_LONGEST_RANGE = 1 << 24
# Older releases of msgspec raise the other two, for an array as a mapping and for an integer too large for a float.
_MISMATCH = (msgspec.ValidationError, AttributeError, SystemError)
_SCALARS = {int, float, str}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100  # room for a whole name
_BRIEF.maxlevel = 2


class PlaitError(Exception):
    """The base of every error that plait raises on purpose."""


class ConfigError(PlaitError, ValueError):
    """The model or the engine's options cannot be served."""


class Unsupported(ConfigError):
    """A sound config that plait's own layers cannot run, though transformers' may."""


class RequestError(PlaitError, ValueError):
    """A request was refused. Other requests are unaffected."""


class EngineError(PlaitError, RuntimeError):
    """The engine has stopped, or cannot do this now."""


def shown(value: object) -> str:
    """A user's value as it may appear in a message: escaped, and cut if long."""
    return _BRIEF.repr(value)


def size_text(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} bytes"


def cause_of(error: BaseException) -> str:
    """The first sentence of another library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")[:300]


def checked(name: str, value: Any, kind: Any, refusal: type[PlaitError], strict: bool = True) -> Any:
    """A user's value as a `kind`. Arrays, NumPy's numbers, ranges and paths count as Python's plain values."""
    try:
        try:
            return msgspec.convert(value, kind, strict=strict)
        except _MISMATCH:
            return msgspec.convert(_plain(value), kind, strict=strict)
    except (*_MISMATCH, UnicodeError, RecursionError) as error:
        raise refusal(f"{name} cannot be {shown(value)}: {str(error)[:300]}.") from None


def valid_unicode(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} holds half of a surrogate pair; send valid Unicode.") from None
    return text


def unwrapped(value: Any) -> Any:
    """Arrays, tensors and ranges as lists, and NumPy's numbers as Python's. It does not look inside lists.

    What cannot become one stays as it is, to be refused for its type.
    """
    if isinstance(value, range):
        return value if value[_LONGEST_RANGE:] else list(value)
    try:
        return value.tolist() if hasattr(value, "tolist") else value
    except (RuntimeError, TypeError):  # such as a tensor without data
        return value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else _plain(item) for item in value]  # millions, perhaps
    if isinstance(value, Mapping):
        return {key.item() if hasattr(key, "item") else key: _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return unwrapped(value)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:100], names, n=1)
    way_out = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(names)}."
    return f"Unknown {kind} {shown(name)}; {way_out}"
