"""Checks a conversation, and rewrites what a chat template would refuse or drop into what it takes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from plait.protocol.errors import RequestError, shown, unwrapped
from plait.text.dialects.formats import CallFormat, ThoughtFormat
from plait.text.takes import Message, Takes

MAX_MESSAGES = 32_768
_REASONING = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read


def checked_messages(messages: Any) -> list[Message]:
    """Content is text, arguments are mappings, calls have ids, and results have their calls' ids and names."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a list of at least one message, not {shown(messages)}.")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"A conversation may have {MAX_MESSAGES:,} messages, but this one has more; shorten it.")
    conversation, names, unanswered = [_plain(message) for message in messages], dict[str, str](), list[str]()
    for index, message in enumerate(conversation):
        if (calls := message.get("tool_calls")) is not None:
            if not isinstance(calls, list | tuple):
                raise RequestError(f"tool_calls must be a list of calls, not {shown(calls)}.")
            message["tool_calls"] = [_call(call, f"call_{index}_{place}") for place, call in enumerate(calls)]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            unanswered = [call["id"] for call in reversed(message["tool_calls"])]
        elif message["role"] == "tool":
            answered = str(message.get("tool_call_id") or (unanswered.pop() if unanswered else ""))
            message |= {"tool_call_id": answered} if answered else {}
            message |= {"name": names[answered]} if answered in names else {}
    return conversation


def text_of(content: Any, kinds: tuple[str, ...] = ("text",)) -> str:
    """Of a string, or of parts of these types."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(f"A message's content must be text or a list of text parts, not {shown(content)}.")
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") in kinds and isinstance(part.get("text"), str)):
            raise RequestError(f"Only text is served, but a message holds {shown(part)}; send parts of text alone.")
    return "\n".join(part["text"] for part in content)


def with_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]], calls: CallFormat) -> list[Message]:
    """Describes the tools in the system message, for a template that does not."""
    lines = [
        "These functions are available. Each line gives one's name, purpose and parameters:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "\nWhen a function would help, call it by writing exactly this form, then stop and wait for its result:",
        calls.write([("function_name", {"parameter_name": "value"})]),
    ]
    leading = _leading_systems(messages)
    return [*messages[:leading], {"role": "system", "content": "\n".join(lines)}, *messages[leading:]]


def fitted(
    messages: list[Message], takes: Takes, thoughts: ThoughtFormat | None, spelled: CallFormat | None
) -> list[Message]:
    """If calls are to be `spelled` in some format, they and their results become ordinary text."""
    if thoughts and thoughts.inline:
        messages = [_with_thought(own, thoughts) if "reasoning" in own else own for own in messages]
    if any("tool_calls" in own for own in messages):
        if spelled:
            messages = [_spelled(own, spelled) for own in messages]
        else:
            messages = messages if takes.several_calls else _one_call_each(messages)
            messages = [_native(own, takes) for own in messages]
    return _with_systems_placed(messages, takes)


def _plain(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"Each message needs a role and content, but one is {shown(message)}.")
    given = {key: value for key, own in message.items() if not _is_empty(value := unwrapped(own))}
    if (thought := next((given[key] for key in _REASONING if key in given), None)) is not None:
        if not isinstance(thought, str):
            raise RequestError(f"A message's reasoning must be text, not {shown(thought)}.")
        given |= dict.fromkeys(_REASONING, thought)
    role = "system" if message["role"] == "developer" else message["role"]
    return {**given, "role": role, "content": text_of(message.get("content"))}


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def _call(call: Any, spare_id: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise RequestError(f"Each of tool_calls needs a function with a name, but one is {shown(call)}.")
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError(
            f"The arguments of an earlier call to {shown(name)} must be a JSON object, not {shown(given)}; "
            "complete them, or leave out a call that was cut short."
        )
    function = {"name": name, "arguments": arguments}
    return {"id": str(call.get("id") or spare_id), "type": "function", "function": function}


def _with_thought(message: Message, thoughts: ThoughtFormat) -> Message:
    rest = {key: value for key, value in message.items() if key not in _REASONING}
    return rest | {"content": thoughts.opener + message["reasoning"] + thoughts.closer + message["content"]}


def _spelled(message: Message, calls: CallFormat) -> Message:
    if message["role"] == "tool":
        result = f"The function {message.get('name', 'that you called')} returned:\n{message['content']}"
        return {"role": "user", "content": result, "joins": True}
    if "tool_calls" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    written = calls.write([(own["function"]["name"], own["function"]["arguments"]) for own in message["tool_calls"]])
    return rest | {"content": f"{message['content']}\n{written}".lstrip()}


def _one_call_each(messages: list[Message]) -> list[Message]:
    """A message with several calls becomes a turn for each, followed by its result."""
    turns: list[list[Message]] = []
    asked: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") in asked:
            asked.pop(message["tool_call_id"]).append(message)
        elif "tool_calls" not in message:
            turns.append([message])
        for place, call in enumerate(message.get("tool_calls", ())):
            turns.append([({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]}])
            asked[call["id"]] = turns[-1]
    return [message for turn in turns for message in turn]


def _native(message: Message, takes: Takes) -> Message:
    def known_as(given: str) -> str:
        return given if takes.any_id else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": known_as(str(message["tool_call_id"]))}
    if "tool_calls" not in message:
        return message
    if message["content"] and not takes.text_with_calls:
        thought = f"{message.get('reasoning', '')}\n\n{message['content']}".lstrip()
        message = message | dict.fromkeys(_REASONING, thought) | {"content": ""}
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if not takes.arguments_as_mapping:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        calls.append(call | {"id": known_as(call["id"]), "function": function})
    return message | {"tool_calls": calls}


def _with_systems_placed(messages: list[Message], takes: Takes) -> list[Message]:
    """Leading system messages become one. Later ones stay where they stand, or each turn would miss the cache."""
    leading = _leading_systems(messages)
    if leading > 1:
        messages = [_joined(messages[:leading]), *messages[leading:]]
    runs: list[list[Message]] = []
    in_loop = any("tool_calls" in own for own in messages)
    may_lead = takes.system_with_calls if in_loop else takes.system
    for message in messages:
        if message["role"] == "system" and not (takes.later_system if runs else may_lead):
            message = {"role": "user", "content": message["content"], "joins": True}
        if runs and message["role"] == "user" and _joins(runs[-1], message, takes):
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _joins(run: list[Message], user: Message, takes: Takes) -> bool:
    """Agents send a user's text after a result, or twice in a row, which some templates refuse."""
    if run[0]["role"] == "tool":
        return not takes.user_after_result
    return run[0]["role"] == "user" and ("joins" in user or "joins" in run[-1] or not takes.user_twice)


def _leading_systems(messages: list[Message]) -> int:
    return next((index for index, own in enumerate(messages) if own["role"] != "system"), len(messages))


def _joined(run: list[Message]) -> Message:
    first = {key: value for key, value in run[0].items() if key != "joins"}
    return first | {"content": "\n\n".join(own["content"] for own in run)}
