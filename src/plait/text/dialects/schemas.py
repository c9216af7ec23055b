"""What a tool's JSON schema says of a value, for formats that do not write it as JSON. Any schema may come."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import count
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_CHOICES = {"anyOf": "", "oneOf": "", "enum": "const", "type": "type"}  # each list, and the keyword that its items are
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # whose keys are not keywords
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LEFT_OUT = {
    *("description", "title", "default", "examples"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_MOST_STEPS = 10_000  # nested choices multiply


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")


def variants(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a schema, with references followed. Each has one `type` at most; enums become `const`."""
    followed, steps = set(), count()

    def expand(given: Any) -> Iterator[Schema]:
        own = dict(given) if isinstance(given, Mapping) else {}
        options: Iterable[Any] = ()
        if isinstance(reference := own.pop("$ref", None), str):
            options = () if reference in followed else [_target(reference, root)]
            followed.add(reference)
        elif key := next((key for key in _CHOICES if isinstance(own.get(key), list)), None):
            options = ({_CHOICES[key]: option} if _CHOICES[key] else option for option in own.pop(key))
        elif isinstance(own.get("allOf"), list):
            options = [reduce(_merged, own.pop("allOf"), dict[str, Any]())]
        elif given is not False:
            yield own | {"type": type_of(own["const"])} if "const" in own else own
        for option in options:
            if next(steps) >= _MOST_STEPS:
                return
            yield from expand(_merged(own, option))

    try:
        return list(expand(schema))
    except RecursionError:  # a chain of a thousand references
        return [{}]


def properties(schema: Schema) -> Schema:
    return listed if isinstance(listed := schema.get("properties"), Mapping) else {}


def parameter(schema: Schema, key: str) -> list[Schema]:
    """Its variants; none if the schema does not say what types it has."""
    described = [properties(own).get(key, own.get("additionalProperties", False)) for own in variants(schema, schema)]
    found = variants({"anyOf": [own for own in described if own is not False]}, schema)
    return found if all(own.get("type") in ("null", *_TYPES.values()) for own in found) else []


def enforceable(schema: Any) -> Any:
    """Without what llguidance would refuse, since a client can seldom change its tools, and without their prose."""
    if isinstance(schema, list):
        return list(map(enforceable, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ("const", "enum"):
            kept[key] = value
        elif key in _BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: enforceable(own) for name, own in value.items()}
        elif value is not None and key not in _LEFT_OUT and (key != "format" or value in _FORMATS):
            kept["anyOf" if key == "oneOf" and "anyOf" not in schema else key] = enforceable(value)
    return kept


def _merged(outer: Schema, inner: Any) -> dict[str, Any]:
    inner = inner if isinstance(inner, Mapping) else {}
    both = {**outer, **inner}
    if properties(outer) and properties(inner):
        both["properties"] = {**properties(outer), **properties(inner)}
    if isinstance(outer.get("required"), list) and isinstance(inner.get("required"), list):
        both["required"] = outer["required"] + inner["required"]
    return both


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root
