"""What a chat template takes, as trying it on small conversations shows."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

_SYSTEM, _USER = {"role": "system", "content": "@rule@"}, {"role": "user", "content": "@question@"}
_ANSWER = {"role": "assistant", "content": "@answer@"}
_FUNCTION = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Takes:
    system: bool
    system_with_calls: bool
    later_system: bool
    tools: bool
    calls: bool
    several_calls: bool
    arguments_as_mapping: bool
    any_id: bool
    text_with_calls: bool  # some refuse it beside a thought, and some write it after the results, which ends the turn
    user_after_result: bool
    user_twice: bool


def tried_out(render: Callable[[list[Message], list[dict[str, Any]]], str]) -> Takes:
    """`render` takes messages and tools, and gives an empty text if the template refuses them."""

    def alone(*messages: Message) -> str:
        return render(list(messages), [])

    def with_tool(*messages: Message) -> str:
        return render(list(messages), [{"type": "function", "function": _FUNCTION}])

    mapped = with_tool(*_loop(as_mapping=True))
    as_mapping = "@value0@" in mapped and "'@value0@'}" not in mapped  # as Python would print it
    loop = user, asking, result = _loop(as_mapping)
    spoken = with_tool(user, asking | {"content": "@text@", "thinking": "so", "reasoning_content": "so"}, result)
    unknown = not alone(_USER)  # a refusal then shows nothing
    return Takes(
        system=unknown or "@rule@" in alone(_SYSTEM, _USER),
        system_with_calls="@rule@" in with_tool(_SYSTEM, *loop),
        later_system="@rule@" in alone(_USER, _ANSWER, _SYSTEM, _USER).partition("@answer@")[2],
        tools="probe_tool" in with_tool(_USER),
        calls=all(mark in with_tool(*loop) for mark in ("@value0@", "@result0@")),
        several_calls="@value1@" in with_tool(*_loop(as_mapping, count=2)),
        arguments_as_mapping=as_mapping,
        any_id=bool(with_tool(*_loop(as_mapping, stem="a_longer_call_id"))),
        text_with_calls=bool(spoken) and "@text@" not in spoken.partition("@result0@")[2],
        user_after_result=bool(with_tool(*loop, _USER)),
        user_twice=unknown or bool(alone(_USER, _USER)),
    )


def _loop(as_mapping: bool, count: int = 1, stem: str = "probe123") -> list[Message]:
    """A question, calls and their results. The ids have nine characters, which every template takes."""
    calls, results = [], []
    for index in range(count):
        values, name = {"key": f"@value{index}@"}, f"{stem}{index}"
        function = {"name": "probe_tool", "arguments": values if as_mapping else json.dumps(values)}
        calls.append({"id": name, "type": "function", "function": function})
        results.append({"role": "tool", "content": f"@result{index}@", "tool_call_id": name, "name": "probe_tool"})
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
