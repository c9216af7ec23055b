"""Checks a request's tools and its choice among them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait.protocol.errors import RequestError, cause_of, shown, unknown_name
from plait.text.dialects.formats import NAME
from plait.text.dialects.schemas import Schema, properties

MAX_TOOLS = 1024
_COMBINED = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


@dataclass(frozen=True)
class Tools:
    listed: Sequence[dict[str, Any]] = ()  # for the prompt
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of those that may be called
    required: bool = False
    parallel: bool = True


def check_tools(given: Sequence[Mapping[str, Any]], choice: str | Mapping[str, Any] | None, parallel: bool) -> Tools:
    if len(given) > MAX_TOOLS:
        raise RequestError(f"A request may have {MAX_TOOLS} tools, but this one has {len(given)}; send fewer.")
    try:
        json.dumps(given)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"tools must be plain JSON: {cause_of(error)}.") from None
    functions: dict[str, dict[str, Any]] = {}
    for function in map(_function, given):
        if functions.setdefault(function["name"], function) is not function:
            raise RequestError(f"Two tools are named {shown(function['name'])}; give each its own name.")
    mode, names = _chosen(choice, list(functions))
    if mode == "required" and not (functions and names):
        raise RequestError("tool_choice asks for a call, but there is no tool to call; add tools, or leave it out.")
    for name in names:
        if name not in functions:
            raise RequestError(
                f"tool_choice names a tool that is not in tools. {unknown_name('tool', name, functions)}"
            )
    if mode == "none":
        return Tools()
    # Where a grammar keeps the model to its choice, all tools stay in the prompt, which then stays in the cache.
    listed = [{"type": "function", "function": functions[name]} for name in (names if mode == "auto" else functions)]
    named = isinstance(choice, Mapping) and choice["type"] == "function"
    return Tools(listed, {name: _schema(functions[name]) for name in names}, mode == "required", parallel and not named)


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    if tool.get("type", "function") != "function":
        raise RequestError(f"Tools of type {shown(tool['type'])} are not served; use the type 'function'.")
    function = tool.get("function")
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise RequestError(f"The tool {shown(tool)} has no name; give it a `function` with a `name`.")
    if not re.fullmatch(NAME, name):
        raise RequestError(f"A tool cannot be named {shown(name)}; use 1 to 256 letters, digits and _ - . : /.")
    function = {key: value for key, value in function.items() if value is not None}
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"The description of the tool {shown(name)} must be text.")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise RequestError(f"The parameters of the tool {shown(name)} must be a JSON schema of type 'object'.")
    return function


def _chosen(choice: str | Mapping[str, Any] | None, names: list[str]) -> tuple[str, list[str]]:
    match choice:
        case None | "auto" | "none" | "required":
            return str(choice or "auto"), names
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            if all(isinstance(tool, Mapping) for tool in allowed):
                return mode, list(dict.fromkeys(_function(tool)["name"] for tool in allowed))
    raise RequestError(
        f"tool_choice cannot be {shown(choice)}; use 'auto', 'none', 'required', a named function or allowed_tools."
    )


def _schema(function: Mapping[str, Any]) -> Schema:
    """A function that lists its parameters takes no others, unless it says so."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    required = schema.get("required") or []
    all_listed = isinstance(required, list) and all(str(key) in properties(schema) for key in required)
    if "properties" in schema and all_listed and not schema.keys() & _COMBINED:
        return {"additionalProperties": False, **schema}
    return schema
