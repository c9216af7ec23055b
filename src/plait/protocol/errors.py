"""Errors whose message is meant for the user: one sentence with the cause and the way out."""

import difflib
import reprlib
from collections.abc import Iterable


class PlaitError(Exception):
    """The base of every error that plait raises on purpose."""


class ConfigError(PlaitError, ValueError):
    """The model or the engine's options cannot be served."""


class RequestError(PlaitError, ValueError):
    """A request was refused. Other requests are unaffected."""


class EngineError(PlaitError, RuntimeError):
    """The engine has stopped, or cannot do this now."""


def shown(value: object) -> str:
    """A user's value as it may appear in a message: escaped, and cut if long."""
    return reprlib.repr(value)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:100], names, n=1)
    way_out = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(names)}."
    return f"Unknown {kind} {shown(name)}; {way_out}"
