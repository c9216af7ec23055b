"""A request to /v1/messages, as the messages and options of a chat."""

import re
from typing import Annotated, Any, Literal

import msgspec

from plait.engine.intake import parse_options
from plait.protocol.errors import RequestError, shown
from plait.server.blocks import function_call, function_tool, skip_tool
from plait.server.http import Json
from plait.text.history import text_of
from plait.text.tools import MAX_TOOLS

BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")  # it changes on every call, so no prefix would be reused
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Turn(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Asked(msgspec.Struct, frozen=True):
    messages: Annotated[list[Turn], msgspec.Meta(min_length=1)]
    system: str | list[Json] = ""
    tools: Annotated[list[Json], msgspec.Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: Json = {}
    stream: bool = False


def as_chat(body: Json) -> tuple[Asked, list[Json], Json]:
    """The fields, the messages and the chat's options."""
    asked = parse_options(Asked, body)
    if unserved := next((name for name in ("container", "mcp_servers") if body.get(name)), None):
        raise RequestError(f"{unserved} is not supported; leave it out.")
    system = BILLING.sub("", text_of(asked.system))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for message in asked.messages:
        messages += _turns(message)
    if messages[1:] and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    choice, effort = asked.tool_choice, asked.output_config.get("effort") or "medium"
    options = {
        "tools": [function_tool(tool, "input_schema") for tool in asked.tools if _is_served(tool)],
        "tool_choice": _CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": "none" if asked.thinking.type == "disabled" else effort,
        "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    return asked, messages, options


def output_schema(wanted: Any) -> Json | None:
    match wanted:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
    raise RequestError(f"output_config.format cannot be {shown(wanted)}; give the type json_schema and a schema.")


def _is_served(tool: Json) -> bool:
    """Anthropic's own tools, such as web search, have a type and no schema."""
    if not (served := tool.get("type") in (None, "custom")):
        skip_tool(tool["type"])
    return served


def _result_text(content: Any) -> str:
    """An agent replays its tools' results on every turn, so refusing an image among them would end its session."""

    def as_text(part: Any) -> Any:
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return {"type": "text", "text": name}
            case {"type": "image" | "document" as kind}:
                return {"type": "text", "text": f"[{kind} left out: this model reads only text]"}
        return part

    return text_of(list(map(as_text, content)) if isinstance(content, list) else content)


def _turns(message: Turn) -> list[Json]:
    """Each result of a tool is a message of its own, before what the user says beside it."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, texts, thoughts, calls = [], [], [], []
    for block in message.content:
        match block.get("type"), message.role:
            case "tool_result", "user":
                result = "Error: " * bool(block.get("is_error")) + _result_text(block.get("content"))
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result})
            case "tool_use", "assistant":
                calls.append(function_call(block.get("id"), block.get("name"), block.get("input")))
            case "thinking" | "redacted_thinking", "assistant":
                thoughts.append(text_of(block.get("thinking")))
            case _:
                texts.append(block)
    own = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    said = {"role": message.role, "content": text_of(texts)} | {key: own[key] for key in own if own[key]}
    return [*results, said] if texts or not results else results
