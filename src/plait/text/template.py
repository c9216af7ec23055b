"""A chat template: the model's own, or one that the operator gives."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from plait.config.fields import read_fields
from plait.protocol.errors import ConfigError, RequestError, shown
from plait.text.dialects.schemas import properties
from plait.text.encoding import read_text, trimmed_template
from plait.text.takes import Message, Takes, tried_out
from plait.text.tokenizer import Tokenizer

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
        try:
            try:
                return self._render(messages, tools, **variables)
            except Exception as error:
                if not tools or isinstance(error, TimeoutError):
                    raise
                return self._render(messages, list(map(_plainer, tools)), **variables)
        except Exception as error:  # a template is a program, and may raise anything, or quote any message
            cause = repr(str(error)[:500])[1:-1]
            raise RequestError(f"The model's chat template refused these messages: {cause}") from None

    @cached_property
    def takes(self) -> Takes:
        return tried_out(self._tried)

    def _tried(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> str:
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
            self._render([{"role": "user", "content": ""}], ())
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
        saved = read_fields(Path(path)).read(str, "chat_template") if path.endswith(".json") else read_text(Path(path))
        text = trimmed_template(saved)
    if "{{" not in text and "{%" not in text:
        raise ConfigError(f"chat_template {shown(given)} is neither Jinja text nor a file of it; check the path.")
    return text
