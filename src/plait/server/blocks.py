"""What the two protocols with typed content blocks share: Anthropic's messages and OpenAI's responses."""

import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from plait.engine.calls import chat_call
from plait.engine.intake import Intake
from plait.engine.message import Block
from plait.engine.reply import Update
from plait.protocol.errors import RequestError, shown
from plait.server.exchange import Exchange
from plait.server.http import Json


class Blocks(Exchange):
    """One reply, whose blocks each open, grow and close."""

    last_line = b""
    _open: Block | None = None

    def ask(self, intake: Intake, messages: list[Json], params: Json, keywords: Json) -> None:
        self.replies = [self.reply] = chat_call(intake, messages, {**params, "n": 1}, keywords, self.stream).replies
        assert self.reply.message
        self.message = self.reply.message

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grown(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def events(self, update: Update) -> Iterator[Json]:
        for block, text in update.pieces:
            if text:
                yield self.grown(block, text)
                continue
            if self._open:
                yield from self.closed(self._open)
            self._open = block
            yield from self.opened(block)
        if self.reply.finish and self._open:
            yield from self.closed(self._open)


def function_call(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(tool: Json, schema_key: str) -> Json:
    function = {"name": tool.get("name"), "description": tool.get("description"), "parameters": tool.get(schema_key)}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def skip_tool(kind: Any) -> None:
    if not (isinstance(kind, str) and re.fullmatch(r"\w{1,64}", kind, re.ASCII)):
        raise RequestError(f"A tool's type cannot be {shown(kind)}; use function.")
    _notice(kind)


@lru_cache(64)
def _notice(kind: str) -> None:
    """Once for each kind, since an agent sends the same tools on every turn."""
    logging.getLogger(__name__).warning("Tools of the type %r cannot be served, and are left out of prompts.", kind)
