"""/v1/messages"""

import uuid
from collections.abc import Iterator

import msgspec

from plait.engine.intake import COMMON_KEYWORDS, Intake, parse_options
from plait.engine.message import Block
from plait.engine.reply import Update
from plait.server.anthropic.request import as_chat, output_schema
from plait.server.blocks import Blocks
from plait.server.exchange import Exchange, Plain
from plait.server.http import Json, picked
from plait.text.chat import ChatOptions

SAMPLING = ("temperature", "top_p", "top_k", "seed")
_DELTAS = {
    "text": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Ending(msgspec.Struct, frozen=True):
    max_tokens: int
    stop_sequences: str | list[str] | None = None


def count_tokens(intake: Intake, body: Json, model: str) -> Exchange:
    _, messages, options = as_chat(body)
    prompt = intake.chat.prompt(messages, parse_options(ChatOptions, options), counted=True)
    return Plain([], lambda: {"input_tokens": len(prompt.ids)})


class Messages(Blocks):
    def __init__(self, intake: Intake, body: Json, model: str) -> None:
        asked, messages, options = as_chat(body)
        ending = parse_options(Ending, body)
        # Agents ask every model to think. One that cannot is within any budget.
        thinks = asked.thinking.type != "disabled" and intake.chat.reasoning_parser
        params = picked(body, *SAMPLING) | {
            "max_tokens": ending.max_tokens,
            "stop": ending.stop_sequences,
            "json_schema": output_schema(asked.output_config.get("format") or body.get("output_format")),
            "thinking_budget": asked.thinking.budget_tokens if thinks else None,
        }
        keywords = picked(body, *COMMON_KEYWORDS) | {"rid": f"msg_{uuid.uuid4().hex}"}
        self.stream = asked.stream
        self.ask(intake, messages, params, options | keywords)
        self._head = {"id": self.reply.name, "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        content = [_content(block, block.text, block.arguments) for block in self.message.blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def events(self, update: Update) -> Iterator[Json]:
        if not update.first_token:  # only now is it known how much of the prompt was cached
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": {**self._head, **empty, "usage": self._usage()}}
        yield from super().events(update)

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.number, "content_block": _content(block, "", None)}

    def grown(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.number, "delta": {"type": kind, key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            signature = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.number, "delta": signature}
        yield {"type": "content_block_stop", "index": block.number}

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _ending(self) -> Json:
        self.refuse_if_aborted()
        if isinstance(matched := self.reply.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        done = "tool_use" if self.message.asks_for_tools else "end_turn"
        return {"stop_reason": "max_tokens" if self.reply.finish == "length" else done, "stop_sequence": None}

    def _usage(self) -> Json:
        reply = self.reply
        return {
            "input_tokens": len(reply.request.prompt) - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.tokens),
        }


def _content(block: Block, text: str, arguments: Json | None) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments or {}}
    if block.kind == "thought":  # clients need a signature, and nothing checks it
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    return {"type": "text", "text": text}
