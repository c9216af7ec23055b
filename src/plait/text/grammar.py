"""A request's constraint as an expression in llguidance's Lark, which a reply's frame then embeds."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from plait.protocol.errors import RequestError, cause_of, shown, valid_unicode
from plait.protocol.params import SamplingParams

MAX_GRAMMAR_CHARACTERS = 256 << 10  # of a schema, or of all the tools that a call is held to
MAX_RULES = 1000  # of GBNF, whose conversion takes quadratic time
TEXT = "/(?s:.*)/"
_WHITESPACE = r" |\n[ \t]{0,12}"  # between JSON's tokens; without a bound a greedy model may never leave it
_PLACE = re.compile(r"(at )?\d+\(\d+\): ")  # in the whole grammar, of which the user wrote only a part
_ONE_WAY = re.compile(r"(?m)^[ \t]*[\w?!.-]+\s*\[[^\]\n]*\b(stop|max_tokens)\s*=")


class Lark:
    """A grammar that is being written."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """llguidance knows the `markers` by id only: no text matches them."""
        self._markers, self._size = markers, 0
        self._bodies: dict[str, str] = {}
        self._names: dict[object, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items())])

    def literal(self, text: str) -> str:
        pieces = filter(None, self._pieces(text))
        return " ".join(f"<[{self._markers[own]}]>" if own in self._markers else quoted(own) for own in pieces) or '""'

    def _pieces(self, text: str) -> list[str]:
        """Text and markers in turn."""
        found = sorted((marker for marker in self._markers if marker in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]

    def _named(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        if (key := (body, attributes)) not in self._names:
            name = self._names[key] = f"{prefix}_{len(self._names)}"
            self._bodies[name + attributes] = body
            self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:  # at once, since a small schema can make a huge grammar
            raise RequestError(
                f"The tools or tags make a grammar of over {MAX_GRAMMAR_CHARACTERS:,} characters; send fewer."
            )
        return self._names[key]


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # which JSON allows raw, and Lark does not


def json_rule(schema: Mapping[str, Any]) -> str:
    """If the schema says so, keywords that llguidance cannot enforce are passed over."""
    lenient = schema.get("x-guidance") == {"lenient": True}
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The JSON schema is not plain JSON: {cause_of(error)}.") from None


def answer_rule(params: SamplingParams, markers: Mapping[str, int]) -> str | None:
    """`markers` are the tokens that a grammar can name only by id."""
    if params.json_schema is not None:
        return json_rule(_object("json_schema", params.json_schema))
    if params.regex:
        return _regex_rule(params.regex)
    if params.ebnf:
        return _ebnf_rule(params.ebnf)
    if params.choice:
        return either(map(quoted, params.choice))
    if params.structural_tag is not None:
        try:
            return _Tags(markers).rule(_object("structural_tag", params.structural_tag))
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise RequestError(f"structural_tag lacks a key, or has one of the wrong type ({error!r}).") from None
    return None


def checked_size(grammar: str) -> str:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"A schema or grammar may have at most {MAX_GRAMMAR_CHARACTERS:,} characters; shorten it.")
    return valid_unicode("A schema or grammar", grammar)


def refusal(cause: str) -> RequestError:
    """Of llguidance's error."""
    first, *more = cause.strip().splitlines()
    detail = next((line.removeprefix("error:") for line in more if line.startswith("error:")), "")  # of a regex
    cause = (_PLACE.sub("", first)[:400] + detail).rstrip(".")
    return RequestError(f"The schema or grammar cannot be used: {cause}; correct or simplify it.")


def _object(name: str, given: str | Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        value = json.loads(checked_size(given).removeprefix("\ufeff")) if isinstance(given, str) else given
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must be a JSON object, not {shown(value)}.")
    return value


def _regex_rule(pattern: str) -> str:
    """Digits and words are ASCII, as in a schema's patterns."""
    return f"/{regex_to_lark(checked_size(pattern), 'dw')}/"


def _ebnf_rule(source: str) -> str:
    source = checked_size(source).removeprefix("\ufeff").replace("\r\n", "\n")
    source = re.sub(r"\n\s{64,}", "\n", source)  # llguidance searches a run of blank lines again from each
    if source.count("::=") > MAX_RULES:
        raise RequestError(f"ebnf may have at most {MAX_RULES:,} rules; merge some.")
    if _ONE_WAY.search(source):
        raise RequestError("ebnf cannot use stop= or max_tokens=; use suffix= or lazy.")
    try:
        return f"%lark {{\n{any_to_lark(source)}\n}}"
    except Exception as error:  # the converter raises plain ones
        raise RequestError(f"ebnf is neither GBNF with a root rule nor Lark: {cause_of(error)}.") from None


class _Tags(Lark):
    """Structural tags: `structures` with `triggers`, or a tree of formats under `format`."""

    def rule(self, given: Mapping[str, Any]) -> str:
        checked_size(repr(given))
        if "structures" in given:
            tags = [
                {**tag, "content": {"type": "json_schema", "json_schema": tag.get("schema") or {}}}
                for tag in given["structures"]
            ]
            given = {"format": {"type": "triggered_tags", "triggers": given["triggers"], "tags": tags}}
        return f"%lark {{\n{self.source(self._format(given['format']))}\n}}"

    def _format(self, node: Mapping[str, Any]) -> str:
        match node["type"]:
            case "const_string":
                return self.literal(node["value"])
            case "json_schema" if node.get("style", "json") == "json":
                return json_rule({} if node["json_schema"] is True else node["json_schema"])
            case "regex":
                return _regex_rule(node["pattern"])
            case "grammar":
                return _ebnf_rule(node["grammar"])
            case "any_text" if not node.get("excludes"):
                return TEXT
            case "sequence" | "or":
                return self._named(
                    (" " if node["type"] == "sequence" else " | ").join(map(self._format, node["elements"]))
                )
            case "tag":
                return self._tag(node, node["begin"])
            case "tags_with_separator":
                one = self._named(" | ".join(self._tag(tag, tag["begin"]) for tag in node["tags"]))
                more = "" if node.get("stop_after_first") else f"({self.literal(node['separator'])} {one})*"
                return f"({one} {more})" + "?" * (not node.get("at_least_one"))
            case "triggered_tags" if not node.get("excludes"):
                return self._triggered(node)
        raise RequestError(f"structural_tag has a format that is not supported: {shown(node)}.")

    def _triggered(self, node: Mapping[str, Any]) -> str:
        """Text is free up to a trigger, where one of the tags that begin with it must go on."""
        first, later = [], []
        for tag in node["tags"]:
            trigger = next((text for text in node["triggers"] if text and tag["begin"].startswith(text)), None)
            if trigger is None:
                raise RequestError(f"structural_tag's {shown(tag['begin'])} begins with none of its triggers.")
            rest = self._tag(tag, tag["begin"].removeprefix(trigger))
            first.append(f"{self.literal(trigger)} {rest}")
            later.append(f"{self._until(trigger)} {rest}")
        opening, tags = self._named(" | ".join(first)), self._named(" | ".join(later))
        if node.get("stop_after_first"):
            return opening if node.get("at_least_one") else f"({tags} | {TEXT})"
        return f"({opening if node.get('at_least_one') else ''} {tags}* {TEXT})"

    def _tag(self, tag: Mapping[str, Any], begin: str) -> str:
        ends = [tag["end"]] if isinstance(tag["end"], str) else tag["end"]
        if tag["content"] == {"type": "any_text"} and all(ends):
            return self._named(f"{self.literal(begin)} {either(map(self._until, ends))}")
        content = self._format(tag["content"])
        return self._named(f"{self.literal(begin)} {content} {either(map(self.literal, ends))}")

    def _until(self, text: str) -> str:
        """Any text, through the first `text`."""
        if len(pieces := self._pieces(text)) == 1:
            return self._named(f"{TEXT} {quoted(text)}", attributes="[lazy]")
        return f"{TEXT} {self.literal(''.join(pieces[1:]))}"
