"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

import time
import uuid
from collections.abc import Iterator
from itertools import count, groupby
from operator import itemgetter
from typing import Any

import msgspec

from plait.engine.intake import COMMON_KEYWORDS, Intake, parse_options
from plait.engine.message import Block
from plait.protocol.errors import RequestError, shown
from plait.server.blocks import Blocks, function_call, function_tool, skip_tool
from plait.server.errors import Fault
from plait.server.http import Json, framed, picked
from plait.server.openai.fields import refuse_unsupported, sampling_params
from plait.text.history import text_of

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_PARTS = ("input_text", "output_text", "text")
_TEXTS = {"text": "output_text", "thought": "reasoning_text", "call": "function_call_arguments"}


class ResponseFields(msgspec.Struct, frozen=True):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = {}
    reasoning: Json = {}
    include: list[str] = []
    metadata: dict[str, str] = {}
    max_output_tokens: int | None = None
    stream: bool = False


class Responses(Blocks):
    def __init__(self, intake: Intake, body: Json, model: str) -> None:
        if stored := next((name for name in _STORED if body.get(name)), None):
            raise RequestError(f"{stored} needs stored responses, which plait does not keep; send the whole input.")
        refuse_unsupported(body, {"top_logprobs": (0,), "n": (1,), "truncation": ("disabled",)})
        fields = parse_options(ResponseFields, body)
        if "message.output_text.logprobs" in fields.include:
            raise RequestError("Responses have no log-probabilities here; use /v1/chat/completions.")
        self.stream, self._numbers, tools = fields.stream, count(), _served_tools(fields.tools)
        wanted = fields.text.get("format")
        if isinstance(wanted, dict) and wanted.get("type") == "json_schema":
            wanted = {"type": "json_schema", "json_schema": wanted}
        as_chat = {**body, "max_tokens": fields.max_output_tokens, "response_format": wanted}
        keywords = picked(body, *COMMON_KEYWORDS, "chat_template_kwargs") | {
            "rid": f"resp_{uuid.uuid4().hex}",
            "tools": [function_tool(tool, "parameters") for tool in tools],
            "tool_choice": _chat_tool_choice(fields.tool_choice),
            "parallel_tool_calls": fields.parallel_tool_calls,
            "reasoning_effort": fields.reasoning.get("effort"),
        }
        messages = _conversation(fields.instructions, fields.input)
        self.ask(intake, messages, sampling_params(intake, as_chat, default_limit=None), keywords)
        self._head = picked(body, "instructions", "max_output_tokens", "temperature", "top_p") | {
            "id": self.reply.name,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": tools,
            "tool_choice": fields.tool_choice,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "metadata": fields.metadata,
            "error": None,
            "incomplete_details": None,
        }

    def whole(self) -> Json:
        self.refuse_if_aborted()
        reply, output = self.reply, [self._item(block) for block in self.message.blocks]
        prompt, written = len(reply.request.prompt), len(reply.tokens)
        usage = {
            "input_tokens": prompt,
            "output_tokens": written,
            "total_tokens": prompt + written,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = cut if reply.finish == "length" else {"status": "completed"}
        return {**self._head, **ending, "output": output, "usage": usage}

    def opening(self) -> list[Json]:
        response = {**self._head, "status": "in_progress", "output": [], "usage": None}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def opened(self, block: Block) -> Iterator[Json]:
        empty: Json = {"arguments": ""} if block.kind == "call" else {"content": []}
        item = self._item(block) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.number, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block, ""))

    def grown(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=block.name, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block, block.text))
        yield self._event("output_item.done", output_index=block.number, item=self._item(block))

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failing(self, fault: Fault, path: str) -> bytes:
        error = {"code": "invalid_prompt" if fault.status < 500 else "server_error", "message": fault.message}
        response = {**self._head, "status": "failed", "error": error, "output": []}
        return framed([self._event("failed", response=response)])

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_TEXTS[block.kind]}.{stage}", **_place(block), **logprobs, **fields)

    def _item(self, block: Block) -> Json:
        cut = block is self.message.blocks[-1] and self.reply.finish != "stop"
        cut |= block.kind == "call" and block.arguments is None
        item = {"id": _item_id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return {**item, "type": "function_call", **call}
        if block.kind == "thought":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block, block.text)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block, block.text)]}


def _item_id(block: Block) -> str:
    return {"text": "msg_", "thought": "rs_", "call": "fc_"}[block.kind] + block.id


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.number}
    return place if block.kind == "call" else {**place, "content_index": 0}


def _part(block: Block, text: str) -> Json:
    part = {"type": _TEXTS[block.kind], "text": text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part


def _conversation(instructions: str | None, items: str | list[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    given = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for role, run in groupby(filter(None, map(_message, given)), key=itemgetter("role")):
        parts = list(run)
        messages += [_reply(parts)] if role == "assistant" else parts
    return messages


def _message(item: Json) -> Json | None:
    match item.get("type") or "message":
        case "message":
            return {"role": item.get("role"), "content": text_of(item.get("content"), _TEXT_PARTS)}
        case "reasoning":
            thought = text_of(item.get("content") or item.get("summary"), ("reasoning_text", "summary_text", "text"))
            return {"role": "assistant", "thought": thought}
        case "function_call" | "custom_tool_call" as kind:
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            return {"role": "assistant", "call": function_call(item.get("call_id"), item.get("name"), arguments)}
        case "function_call_output" | "custom_tool_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.get("call_id"),
                "content": text_of(item.get("output"), _TEXT_PARTS),
            }
        case str(kind) if kind.endswith(("_call", "_call_output")):  # of a tool that is not served
            skip_tool(kind)
            return None
        case kind:
            raise RequestError(f"An input item of the type {shown(kind)} is not supported; send its text as a message.")


def _reply(parts: list[Json]) -> Json:
    """The items of one reply become one message again."""
    text, thought = ("".join(part.get(key, "") for part in parts) for key in ("content", "thought"))
    calls = [part["call"] for part in parts if "call" in part]
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": calls}


def _served_tools(tools: list[Json]) -> list[Json]:
    for tool in tools:
        if tool.get("type") != "function":
            skip_tool(tool.get("type"))
    return [tool for tool in tools if tool.get("type") == "function"]


def _chat_tool_choice(choice: Any) -> Any:
    match choice:
        case str():
            return choice
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": list(map(_chat_tool_choice, tools))},
            }
    raise RequestError(f"tool_choice cannot be {shown(choice)}; use auto, none, required or one of the functions.")
