"""What a tool's JSON schema says of a value, for formats that do not write it as JSON. Any schema may come."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_VARIANTS = 10_000


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")


def variants(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a schema, with references followed. Each has one `type` at most, and a `const` for an enum."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    while waiting and len(found) < _MOST_VARIANTS:
        own = dict(first) if isinstance(first := waiting.pop(), Mapping) else {}
        if isinstance(reference := own.pop("$ref", None), str):
            waiting += [] if reference in followed else [_merged(own, _target(reference, root))]
            followed.add(reference)
        elif key := next((key for key in ("anyOf", "oneOf", "enum", "type") if isinstance(own.get(key), list)), None):
            slot = {"enum": "const", "type": "type"}.get(key)
            waiting += [_merged(own, {slot: option} if slot else option) for option in own.pop(key)[::-1]]
        elif isinstance(own.get("allOf"), list) and own["allOf"]:
            part, *rest = own.pop("allOf")
            waiting.append(_merged(own, part) | ({"allOf": rest} if rest else {}))
        elif first is not False:
            found.append(own | {"type": type_of(own["const"])} if "const" in own else own)
    return found


def properties(schema: Schema) -> Schema:
    return listed if isinstance(listed := schema.get("properties"), Mapping) else {}


def parameter_types(schema: Schema, key: str) -> set[str]:
    """Empty if the schema does not say."""
    described = (properties(own).get(key, own.get("additionalProperties", False)) for own in variants(schema, schema))
    types = [option.get("type") for own in described for option in variants(own, schema)]
    return set(map(str, types)) if all(own in ("null", *_TYPES.values()) for own in types) else set()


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
