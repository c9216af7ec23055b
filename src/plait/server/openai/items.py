"""The input of /v1/responses, as the messages and tools of a chat."""

from itertools import takewhile
from typing import Any

from plait.protocol.errors import RequestError, shown
from plait.server.blocks import function_call, skip_tool, text_of
from plait.server.http import Json

_TEXT = ("input_text", "output_text", "text")


def conversation(instructions: str | None, items: str | list[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        _add(messages, item)
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    return [merged, *messages[len(leading) :]] if leading else messages


def _add(messages: list[Json], item: Json) -> None:
    """The items of one reply become one message again."""

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return messages[-1]

    match item.get("type") or "message", item.get("role"):
        case "message", "assistant":
            reply()["content"] += text_of(item.get("content"), _TEXT)
        case "message", role:
            messages.append({"role": role, "content": text_of(item.get("content"), _TEXT)})
        case "reasoning", _:
            thought = text_of(item.get("content") or item.get("summary"), ("reasoning_text", "summary_text", "text"))
            reply()["reasoning_content"] += thought
        case "function_call", _:
            reply()["tool_calls"].append(function_call(item.get("call_id"), item.get("name"), item.get("arguments")))
        case "custom_tool_call", _:
            arguments = {"input": item.get("input")}
            reply()["tool_calls"].append(function_call(item.get("call_id"), item.get("name"), arguments))
        case "function_call_output" | "custom_tool_call_output", _:
            result = text_of(item.get("output"), _TEXT)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
        case str(kind), _ if kind.endswith(("_call", "_call_output")):  # of a tool that is not served
            skip_tool(kind)
        case kind, _:
            raise RequestError(f"An input item of the type {shown(kind)} is not supported; send its text as a message.")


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
