"""A reply as an assistant's message: thoughts, text and tool calls, in the order in which they were written."""

import json
import uuid
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, Literal, NamedTuple

from plait.text.dialects.frame import Frame
from plait.text.parts import Part


@dataclass(eq=False)
class Block:
    kind: Literal["thought", "text", "call"]
    number: int  # among the message's blocks
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])
    written: StringIO = field(default_factory=StringIO)
    name: str = ""  # of a call's function
    call_number: int = 0  # among the message's calls

    @property
    def text(self) -> str:
        """Of a call, its arguments in JSON."""
        return self.written.getvalue()

    @property
    def arguments(self) -> dict[str, Any] | None:
        """None while they are not whole."""
        try:
            value = json.loads(self.text, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


class Piece(NamedTuple):
    block: Block
    text: str  # none opens the block, and so closes the one before


class Message:
    def __init__(self, frame: Frame, bound: bool) -> None:
        """It is `bound` if a grammar of the user's holds its answer."""
        self.markers = frame.kept  # special tokens that it must see
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.reasoning_tokens = 0
        self._reader = frame.reader(bound)
        self._pieces: list[Piece] = []

    @property
    def may_think(self) -> bool:
        return self._reader.may_think

    @property
    def asks_for_tools(self) -> bool:
        """Not if a stop has cut its last call, which nobody should run."""
        return bool(self.calls) and self.calls[-1].arguments is not None

    def push(self, text: str, tokens: int) -> None:
        """The tokens that open and close a thought count as reasoning."""
        thinking = self._reader.thinking
        for part in self._reader.push(text) if text else ():
            self._add(part)
        if thinking or self._reader.thinking:
            self.reasoning_tokens += tokens

    def finish(self, complete: bool) -> None:
        for part in self._reader.finish(complete):
            self._add(part)

    def take(self) -> list[Piece]:
        """What it has gained since the last time."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def as_chat(self) -> dict[str, Any]:
        """As OpenAI's chat gives it, and as `chat` takes it back."""
        thought, text = ("".join(b.text for b in self.blocks if b.kind == kind) for kind in ("thought", "text"))
        calls = [
            {"id": f"call_{call.id}", "type": "function", "function": {"name": call.name, "arguments": call.text}}
            for call in self.calls
        ]
        message: dict[str, Any] = {"role": "assistant", "content": text or (None if calls else "")}
        if thought:
            message |= {"reasoning_content": thought, "reasoning": thought}
        return message | {"tool_calls": calls} if calls else message

    def _add(self, part: Part) -> None:
        kind, text = part
        if kind == "call":
            self.calls.append(block := Block(kind, len(self.blocks), name=text, call_number=len(self.calls)))
            self._open(block)
            return
        if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
            self._open(Block(kind, len(self.blocks)))
        self.blocks[-1].written.write(text)
        if self._pieces and self._pieces[-1].text:
            text = self._pieces.pop().text + text
        self._pieces.append(Piece(self.blocks[-1], text))

    def _open(self, block: Block) -> None:
        self.blocks.append(block)
        self._pieces.append(Piece(block, ""))
