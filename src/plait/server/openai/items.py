"""The input of /v1/responses, as the messages and tools of a chat."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from plait.protocol.errors import RequestError, shown
from plait.server.blocks import function_call, skip_tool, text_of
from plait.server.http import Json

_TEXT = ("input_text", "output_text", "text")


def conversation(instructions: str | None, items: str | list[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    given = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for role, run in groupby(filter(None, map(_message, given)), key=itemgetter("role")):
        parts = list(run)
        messages += [_reply(parts)] if role == "assistant" else parts
    return messages


def _message(item: Json) -> Json | None:
    match item.get("type") or "message":
        case "message":
            return {"role": item.get("role"), "content": text_of(item.get("content"), _TEXT)}
        case "reasoning":
            thought = text_of(item.get("content") or item.get("summary"), ("reasoning_text", "summary_text", "text"))
            return {"role": "assistant", "thought": thought}
        case "function_call" | "custom_tool_call" as kind:
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            return {"role": "assistant", "call": function_call(item.get("call_id"), item.get("name"), arguments)}
        case "function_call_output" | "custom_tool_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": text_of(item.get("output"), _TEXT)}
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


def served_tools(tools: list[Json]) -> list[Json]:
    for tool in tools:
        if tool.get("type") != "function":
            skip_tool(tool.get("type"))
    return [tool for tool in tools if tool.get("type") == "function"]


def chat_tool_choice(choice: Any) -> Any:
    match choice:
        case str():
            return choice
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": list(map(chat_tool_choice, tools))},
            }
    raise RequestError(f"tool_choice cannot be {shown(choice)}; use auto, none, required or one of the functions.")
