"""Writes llguidance's Lark for a format's markers and calls."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from plait.protocol.errors import RequestError, shown
from plait.text.dialects.formats import CallFormat, Tags
from plait.text.dialects.schemas import Schema, enforceable, properties, variants
from plait.text.grammar import Lark, either, json_rule, quoted
from plait.text.tools import Tools

NEWLINES = r"/\n{0,2}/"
_ANY = "(?s:.*)"
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as some templates write them
# What only JSON's own grammar enforces. A format with a `quote` falls back to JSON, which its reader takes too.
_JSON_ONLY = {"prefixItems", "patternProperties", "minProperties", "maxProperties"}
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_BARE_KEY = r"""/[^\s:,{}\[\]<"'][^:,{}\[\]<"\n]{0,63}:/"""


class Rules(Lark):
    def text_until(self, end: str, schema: Schema | None = None) -> str:
        """Text, then `end`. One lexeme holds both where it can, since the lexer never gives back what it has read."""
        lead, marker = self._pieces(end)[0], regex_to_lark(re.escape(end.strip()))
        text = " & ".join([*_string_regexes(schema or {}), f"~/{_ANY}{marker}{_ANY}/"])
        lexeme = self._named(f"({text}) {quoted(lead) if lead else ''}", prefix="TEXT")
        return f"{lexeme} {self.literal(end[len(lead) :])}"

    def calls(self, form: CallFormat, tools: Tools, marked: bool) -> str:
        """If they must be `marked`, they cannot be taken for an answer."""
        options = []
        for name, schema in tools.schemas.items():
            try:
                arguments = self._named(self._arguments(form, enforceable(schema)))
            except RequestError:
                raise
            except (TypeError, ValueError, AttributeError, RecursionError):
                raise RequestError(f"The parameters of the tool {shown(name)} are no valid JSON schema.") from None
            slots = {"$arguments": arguments, "$id": "/[a-zA-Z0-9]{9}/"}
            for spelling in form.spellings:
                pieces = re.split(r"(\$arguments|\$id)", spelling)
                options.append(" ".join(slots.get(own) or self.literal(own.replace("$name", name)) for own in pieces))
        call, lead = self._named(either(options)), self._spaced(form.lead)
        more = f"({self._spaced(form.separator)} {call})*" if tools.parallel and form.separator is not None else ""
        return f"{f'({lead})?' if form.bare and not marked else lead} {call} {more} {self._spaced(form.end)}"

    def _spaced(self, text: str) -> str:
        """With its whitespace optional: templates differ there."""
        return " ".join(quoted(own) + "?" if own.isspace() else self.literal(own) for own in re.split(r"(\s+)", text))

    def _arguments(self, form: CallFormat, root: Schema) -> str:
        if tags := form.tags:
            return either(self._tagged_object(tags, own, root) for own in variants(root, root))
        return self._quoted_value(form.quote, root, root) if form.quote else json_rule(root)

    def _tagged_object(self, tags: Tags, schema: Schema, root: Schema) -> str:
        def member(key: str | None, value: Any) -> str:
            return either(self._tagged(tags, key, own, root) for own in variants(value, root))

        extra = schema.get("additionalProperties", True)
        if not properties(schema) and not schema.get("required") and extra is not False:
            return member(None, extra) + "*"
        return self._members(schema, member, "", ordered=list)

    def _tagged(self, tags: Tags, key: str | None, schema: Schema, root: Schema) -> str:
        raw = schema.get("type", "object" if "properties" in schema else "string") == "string"
        left, right = (tags.before_text if raw else tags.before_json).split("$key")
        before = f"{self.literal(left)} /[a-zA-Z0-9_.-]{{1,64}}/ {self.literal(right)}"
        before = before if key is None else self.literal(left + key + right)
        if not raw:
            return f"{before} {self._json(schema, root)} {self.literal(tags.after)}"
        return f"{before} {self._raw(schema, tags.after)}"

    def _quoted_value(self, quote: str, schema: Any, root: Schema) -> str:
        """One rule for each schema, named before it is written, because a schema may hold itself."""
        if (key := (id(root), json.dumps(schema))) not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._bodies[name] = either(self._quoted_variant(quote, own, root) for own in variants(schema, root))
        return self._names[key]

    def _quoted_variant(self, quote: str, schema: Schema, root: Schema) -> str:
        def member(key: str, value: Any) -> str:
            written = key if re.fullmatch(r"[\w$@.-]+", key) else quoted(key)
            return f"{quoted(written + ':')} {self._quoted_value(quote, value, root)}"

        kind = None if schema.keys() & _JSON_ONLY else schema.get("type")
        if kind == "string":
            return f"{self.literal(quote)} {self._raw(schema, quote)}"
        if "const" in schema:
            return self._json(schema, root)
        if kind == "object" and (properties(schema) or schema.get("additionalProperties") is False):
            members = self._members(schema, member, '","', ordered=lambda keys: sorted(keys, key=str.lower))
            return f'"{{" {members} "}}"'
        if kind == "object" and not schema.get("required"):
            pair = f"{_BARE_KEY} {self._quoted_value(quote, schema.get('additionalProperties', {}), root)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        if kind == "array" and (most := schema.get("maxItems")) != 0:
            item, least = self._quoted_value(quote, schema.get("items", {}), root), schema.get("minItems", 0)
            more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0):d},{most - 1 if most else ""}}}'
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._json(schema, root) if schema else self._quoted_value(quote, _ANY_VALUE, root)

    def _members(
        self, schema: Schema, member: Callable[[str, Any], str], comma: str, ordered: Callable[[Any], list[str]]
    ) -> str:
        """An object's members in one order, each at most once."""
        required = schema.get("required", [])
        listed = {**properties(schema), **{key: True for key in required if key not in properties(schema)}}
        first, later = '""', '""'  # the members from here on: with none before them, and with some
        for key in reversed(ordered(key for key in listed if listed[key] is not False)):
            own = self._named(member(key, listed[key]))
            first = self._named(f"{own} {later}" if key in required else f"{own} {later} | {first}")
            later = self._named(f"({comma} {own}){'' if key in required else '?'} {later}")
        return first

    def _raw(self, schema: Schema, end: str) -> str:
        return self.literal(schema["const"] + end) if "const" in schema else self.text_until(end, schema)

    def _json(self, schema: Schema, root: Schema) -> str:
        if '"$ref"' in json.dumps(schema):  # its references point into the whole schema, so that comes along
            whole = json.dumps({**schema, "$defs": {"root": root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        words = [str(schema["const"])] if "const" in schema else _PYTHON_WORDS.get(schema.get("type", ""), [])
        return either(
            [self._named(json_rule(schema)), *(quoted(own) for own in words if own in ("True", "False", "None"))]
        )


def _string_regexes(schema: Schema) -> list[str]:
    regexes = [f"/(?s:.{{{schema.get('minLength', 0):d},{schema.get('maxLength', '')}}})/"]
    if written := schema.get("pattern"):
        # A lexeme is matched whole, and takes no anchors.
        pieces = re.findall(r"(?s)\\.|\[(?:\\.|[^\]])*\]|.", written)
        inner = regex_to_lark("".join(own for own in pieces if own not in ("^", "$")), "dw")
        regexes.append(f"/{'' if '^' in pieces else _ANY}(?:{inner}){'' if '$' in pieces else _ANY}/")
    return regexes
