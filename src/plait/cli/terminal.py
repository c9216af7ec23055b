"""Text in and out of the standard streams, whatever their encoding."""

import io
import re
import sys
from collections.abc import Iterator

from plait.protocol.errors import RequestError
from plait.text.encoding import encoding_of

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def print_text(text: str) -> None:
    """A model's text, which must not be able to command a terminal. A pipe gets it unchanged."""
    if sys.stdout.isatty():
        text = _escaped(text.replace("\r", ""))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def print_error(message: str) -> None:
    print("error:", _escaped(" ".join(message.splitlines())), file=sys.stderr)


def input_lines(prompt: str = "") -> Iterator[str]:
    """Standard input, each line as soon as it is there, with its newline. `prompt` is shown only on a terminal."""
    if sys.stdin is None:
        raise RequestError("Standard input is closed; pipe some text in, or use a terminal.")
    try:
        yield from _typed_lines(prompt) if sys.stdin.isatty() else _piped_lines()
    except UnicodeError:
        raise RequestError("Standard input is not UTF-8 text; convert it first.") from None


def _typed_lines(prompt: str) -> Iterator[str]:
    try:
        while True:
            yield input(prompt) + "\n"
    except EOFError:
        print(file=sys.stderr)


def _piped_lines() -> Iterator[str]:
    with open(sys.stdin.fileno(), "rb", closefd=False) as data:
        yield from io.TextIOWrapper(data, encoding_of(data.peek(2)))


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
