"""A chat template, and what trying it shows that it takes."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from plait.protocol.errors import ConfigError, RequestError, cause_of, shown
from plait.text.dialects.schemas import properties
from plait.text.encoding import encoding_of, trimmed_template
from plait.text.tokenizer import Tokenizer

Message = dict[str, Any]

_SYSTEM, _USER = {"role": "system", "content": "@rule@"}, {"role": "user", "content": "@question@"}
_ANSWER = {"role": "assistant", "content": "@answer@"}
_FUNCTION_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Template:
    reserved = frozenset(
        ("self", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message")
    )

    def __init__(self, tokenizer: Tokenizer, given: str | None) -> None:
        """`given` is a file or Jinja text, to use in place of the model's own template."""
        own = (tokenizer.published.chat_template or "") if given is None else _read(given)
        self._named = {"default": own} if isinstance(own, str) else own
        self._tokens = tokenizer.published.special_tokens_map
        self.text = "\n".join(self._named.values())
        if given is not None:
            self._check_syntax()

    def render(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = (), **variables: Any) -> str:
        if tools:
            with suppress(Exception):
                return self._render(messages, tools, **variables)
        try:
            return self._render(messages, list(map(_plainer, tools)), **variables)
        except Exception as error:  # a template is a program, and may raise anything, or quote any message
            cause = repr(str(error)[:500])[1:-1]
            raise RequestError(f"The model's chat template refused these messages: {cause}") from None

    def arguments(self, values: Mapping[str, Any]) -> Any:
        """In the form that the template wants."""
        return values if self._takes_mappings else json.dumps(values, ensure_ascii=False)

    @cached_property
    def takes_system(self) -> bool:
        return "@rule@" in self._tried([_SYSTEM, _USER]) or not self._tried([_USER])  # then the trial shows nothing

    @cached_property
    def takes_system_with_calls(self) -> bool:
        return "@rule@" in self._tried([_SYSTEM, *self._loop()])

    @cached_property
    def takes_later_system(self) -> bool:
        return "@rule@" in self._tried([_USER, _ANSWER, _SYSTEM, _USER]).partition("@answer@")[2]

    @cached_property
    def takes_tools(self) -> bool:
        return "probe_tool" in self._tried([_USER], _FUNCTION_DEFAULTS)

    @cached_property
    def takes_calls(self) -> bool:
        text = self._tried(self._loop())
        return "@value0@" in text and "@result0@" in text

    @cached_property
    def takes_several_calls(self) -> bool:
        return "@value1@" in self._tried(self._loop(2))

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self._tried(self._loop(stem="a_longer_call_id")))

    @cached_property
    def takes_text_with_calls(self) -> bool:
        """Some refuse it beside a thought, and some write it after the results, where it ends the turn."""
        user, asking, result = self._loop()
        text = self._tried([user, asking | {"content": "@text@", "thinking": "so", "reasoning_content": "so"}, result])
        return bool(text) and "@text@" not in text.partition("@result0@")[2]

    @cached_property
    def takes_user_after_result(self) -> bool:
        return bool(self._tried([*self._loop(), _USER]))

    @cached_property
    def takes_user_twice(self) -> bool:
        return bool(self._tried([_USER, _USER])) or not self._tried([_USER])

    @cached_property
    def _takes_mappings(self) -> bool:
        text = self._tried(self._loop(as_mapping=True))
        return "@value0@" in text and "'@value0@'}" not in text  # as Python would print it

    def _loop(self, count: int = 1, stem: str = "probe123", as_mapping: bool = False) -> list[Message]:
        """A question, calls and their results. The ids have nine characters, which every template takes."""
        calls, results = [], []
        for index in range(count):
            values = {"key": f"@value{index}@"}
            function = {"name": "probe_tool", "arguments": values if as_mapping else self.arguments(values)}
            calls.append({"id": f"{stem}{index}", "type": "function", "function": function})
            answered = {"tool_call_id": f"{stem}{index}", "name": "probe_tool"}
            results.append({"role": "tool", "content": f"@result{index}@", **answered})
        return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]

    def _tried(self, messages: Sequence[Message], function: dict[str, Any] | None = None) -> str:
        """Empty if the template refuses."""
        if function is None and any("tool_calls" in own for own in messages):
            function = _FUNCTION_DEFAULTS  # a model may have another template for requests with tools
        tools = [] if function is None else [{"type": "function", "function": {"name": "probe_tool", **function}}]
        try:
            return self._render(messages, tools, add_generation_prompt=True)
        except Exception:
            return ""

    def _render(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], **variables: Any) -> str:
        from plait.text.sandbox import run_template  # a start need not wait for Jinja

        if (name := "tool_use" if tools and "tool_use" in self._named else "default") not in self._named:
            raise LookupError(f"none of {', '.join(self._named)} is the default; give one as chat_template")
        return run_template(
            self._named[name], self._tokens | variables | {"messages": messages, "tools": tools or None}
        )

    def _check_syntax(self) -> None:
        from jinja2 import TemplateSyntaxError

        try:
            self._render([_USER], ())
        except TemplateSyntaxError as error:
            raise ConfigError(f"chat_template is not valid Jinja; fix line {error.lineno}: {error.message}") from None
        except Exception:  # it may want other messages than this one
            return


def _plainer(tool: dict[str, Any]) -> dict[str, Any]:
    """The same tool, without what some templates fail on: missing fields, lists of types, defaults that are no text."""
    function: dict[str, Any] = _FUNCTION_DEFAULTS | tool["function"]
    listed = {
        key: dict(own) if isinstance(own, Mapping) else {} for key, own in properties(function["parameters"]).items()
    }
    for own in listed.values():
        if isinstance(own.get("type"), list):
            own["anyOf"] = [{"type": kind} for kind in own.pop("type")]
        if own.keys() & {"enum", "oneOf"} and not isinstance(own.get("default", ""), str):
            own["default"] = json.dumps(own["default"])
    return tool | {"function": function | {"parameters": {**function["parameters"], "properties": listed}}}


def _read(given: str) -> str:
    text = given
    if os.path.isfile(path := os.path.expanduser(given)):
        try:
            data = Path(path).read_bytes()
            text = data.decode(encoding_of(data))
            text = str(json.loads(text)["chat_template"]) if path.endswith(".json") else text
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"{path} is not readable as a template ({cause_of(error)}); save Jinja as UTF-8."
            ) from None
        text = trimmed_template(text)
    if "{{" not in text and "{%" not in text:
        raise ConfigError(f"chat_template {shown(given)} is neither Jinja text nor a file of it; check the path.")
    return text
