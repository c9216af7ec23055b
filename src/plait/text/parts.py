"""What a reply is read into."""

from typing import Literal, NamedTuple

Kind = Literal["thought", "text", "call", "arguments"]


class Part(NamedTuple):
    """A "call" holds a function's whole name. The "arguments" right after it join to that call's JSON object."""

    kind: Kind
    text: str  # never empty
