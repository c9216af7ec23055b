"""Reads a launch line, and the YAML file that it names, as SGLang and vLLM would."""

import argparse
import difflib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import typer

from plait.cli.launch_file import read_yaml
from plait.cli.options import SERVE_GROUPS, one_model
from plait.config.engine import json_option
from plait.config.flags import NAMES, AlwaysOn, Choice, Ignored, Refused, Values, as_flag, option_of, treatment_of
from plait.config.launch import from_text
from plait.config.server import SECRETS
from plait.protocol.errors import ConfigError

Given = list[tuple[str, Any]]  # flags' full names and their values, in order

_KINDS = {name: flag[0] for flags in SERVE_GROUPS.values() for name, flag in flags.items()}
_NAMES = [*_KINDS, *NAMES, "help"]
_SHORT = {
    "-tp": "tp_size",
    "-dp": "dp_size",
    "-pp": "pp_size",
    "-ep": "enable_expert_parallel",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-O": "optimization_level",
}
_FLAG = re.compile(rf"(--\w[\w-]*|{'|'.join(_SHORT)})((?:\.[\w-]+)*)(=.*)?", re.DOTALL)  # name, JSON keys, value
_MOST_KEYS = 64
_EPILOG = (
    "Other flags of SGLang's and vLLM's are always on, ignored with a notice if they only tune speed, or refused with "
    "the reason. A flag may be cut to a unique prefix. docs/flags.md is the reference."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class UsageError(ConfigError):
    """The command line could not be parsed."""


class _Record(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        namespace.given.append((self.dest, True if self.nargs == 0 else values))


def read_launch(words: Sequence[str]) -> tuple[dict[str, Any], str | None]:
    """The options, and the file that some came from. The last mention of one wins, and the file comes first."""
    line = _read_line(words)
    file = dict(line).get("config")
    options: dict[str, Any] = {}
    for name, value in [*(_read_file(file) if file is not None else ()), *line]:
        if name == "config":
            continue
        name, *keys = name.split(".")
        earlier = [options.pop(other) for other in list(options) if _subject(other) == _subject(name)]
        if keys and not isinstance(treatment_of(name), Ignored):
            value = _with_key(json_option(name, earlier[0] or {}) if earlier else {}, keys, value)
        if name.startswith("no_") and isinstance(value := from_text(_subject(name), value), bool):
            value = not value
        options[name.removeprefix("no_")] = value
    return options, file


def _read_file(path: str) -> Given:
    given = []
    for key, value in read_yaml(path).items():
        name, dot, keys = str(key).removeprefix("--").partition(".")
        try:
            name = _full_name(name)
        except UsageError as error:
            raise ConfigError(f"In {path}: {error}.") from None
        if name in ("config", "help"):
            raise ConfigError(f"In {path}: {name} is for the command line alone; take it out of the file.")
        given.append((name + dot + keys, value))
    return given


def _read_line(words: Sequence[str]) -> Given:
    parser, spelled = _documented_parser(), list[str]()
    for word in words:
        if match := _FLAG.fullmatch(re.sub(r"^-O(\d)$", r"-O=\1", word)):
            if spelled and spelled[-1] in map(as_flag, SECRETS):  # the word may be the key, so it is not shown
                raise UsageError(f"{spelled[-1]} needs a key; if that begins with a dash, join them with =")
            name, keys = _SHORT.get(match[1]) or _full_name(match[1][2:]), match[2]
            with suppress(argparse.ArgumentError):  # it has been added before
                _add(parser, name, keys, help=argparse.SUPPRESS)
            word = as_flag(name) + keys + (match[3] or "")
        spelled.append(word)
    found, spare = parser.parse_known_args(spelled, argparse.Namespace(given=[]))
    if spare:  # not shown, since it may be a key that lost its flag
        raise UsageError(f"Word {spelled.index(spare[0]) + 1} after `serve` is neither a known flag nor a flag's value")
    if found.help:
        print(parser.format_help())
        raise typer.Exit
    given: Given = found.given
    if found.named is not None:
        flagged = {option_of(name): value for name, value in given}.get("model_path")
        given += one_model({"model_path": flagged}, found.named).items()
    return given


def _documented_parser() -> argparse.ArgumentParser:
    parser = _Parser("plait serve", "%(prog)s MODEL [flags]", epilog=_EPILOG, add_help=False, allow_abbrev=False)
    parser.add_argument("named", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument("-h", "--help", action="store_true", help="Show this.")
    for title, flags in SERVE_GROUPS.items():
        group = parser.add_argument_group(title)
        for name, (kind, text, *_) in flags.items():
            others = ", ".join(as_flag(other) for other in NAMES if option_of(other) == name)
            metavar = {int: "N", float: "X"}.get(kind, "TEXT")
            _add(group, name, metavar=metavar, help=text + f" See also {others}." * bool(others))
    return parser


def _add(parser: Any, name: str, keys: str = "", **settings: Any) -> None:
    count = None if keys else _values(name)
    parser.add_argument(as_flag(name) + keys, dest=name + keys, action=_Record, nargs=count, **settings)


def _values(name: str) -> Values | None:
    """None is one."""
    match treatment_of(name.removeprefix("no_")):
        case AlwaysOn():
            return 0
        case Ignored(values=count) | Refused(values=count):
            return count
        case Choice():
            return None
    kind = _KINDS.get(_subject(name))
    return 0 if kind is bool else "+" if kind == list[str] else None


def _subject(name: str) -> str:
    return option_of(name.removeprefix("no_"))


def _full_name(written: str) -> str:
    name = written.replace("-", "_")
    names = {*_NAMES, *(f"no_{other}" for other in _NAMES if _values(other) == 0)}
    if name in names or (treatment_of(name) and not name.startswith("no_")):
        return name
    match sorted(other for other in names if other.startswith(name)):
        case []:
            nearest = difflib.get_close_matches(name[:100], names, n=1)
            hint = f" (did you mean {as_flag(nearest[0])}?)" if nearest else ""
            raise UsageError(f"Unknown flag {as_flag(name[:100])}{hint}")
        case [only]:
            return only
        case several:
            raise UsageError(f"{as_flag(name)} is ambiguous: it could be {', '.join(map(as_flag, several))}")


def _with_key(outer: Mapping[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    """vLLM's `--flag.key.key value`, whose value is JSON or else text."""
    key, *deeper = keys
    if len(keys) > _MOST_KEYS:
        raise ConfigError(f"A flag's name has over {_MOST_KEYS} dots; give its value as JSON.")
    if deeper:
        return {**outer, key: _with_key(inner if isinstance(inner := outer.get(key), dict) else {}, deeper, value)}
    with suppress(TypeError, ValueError, RecursionError):
        value = json.loads(value)
    return {**outer, key: value}
