"""Runs a chat template in Jinja's sandbox, with the settings and helpers that transformers gives one."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar

import msgspec
from jinja2 import Template, TemplateError, ext, nodes, parser, pass_context, runtime, sandbox, utils

MAX_SECONDS = 10
_DEADLINES = "@deadlines"  # no template can spell it
_CUT = "@the-reply-goes-on-here@"


def run_template(text: str, given: dict[str, Any]) -> str:
    """A template is a stranger's program, so it gets plain data, and no object whose methods it could call."""
    variables = msgspec.to_builtins({"documents": None, "add_generation_prompt": False} | given, enc_hook=_as_data)
    if not variables.pop("continue_final_message", False):
        return _rendered(text, variables)
    begun = variables["messages"][-1]["content"]
    variables["messages"][-1]["content"] = f"{begun}{_CUT} "  # the space shows whether the template trims
    before, cut, after = (whole := _rendered(text, variables)).rpartition(_CUT)
    if not cut or begun.strip() not in whole:
        raise TemplateError("it drops or changes the final message, so continue_final_message cannot be used")
    return before if after.startswith(" ") else before.rstrip()


def _rendered(text: str, variables: dict[str, Any]) -> str:
    """Some look through all messages for each one, and would keep a thread busy for hours."""
    deadlines = (time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS)
    return _compiled(text).render(variables | {_DEADLINES: deadlines})


@pass_context
def _check_time(context: runtime.Context, _: None) -> None:
    """Opens every turn of a loop. The thread's own time counts, but the wall clock is quicker to read."""
    wall, own = context.parent[_DEADLINES]
    if time.monotonic() > wall and time.thread_time() > own:
        raise TimeoutError(f"it takes more than {MAX_SECONDS} seconds over them; send fewer")


def _as_data(value: Any) -> Any:
    if kind := next((kind for kind in (str, int, float) if isinstance(value, kind)), None):
        return kind(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)


class _Generation(ext.Extension):
    """These tags mark a reply for training, and change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNames(utils.Namespace):
    """Python itself looks up names that begin with an underscore, past the sandbox."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's verdict on an attribute follows from its owner's type, and reaching it is most of a template's time."""

    safe: ClassVar[set[tuple[type, str]]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self.safe and super().is_safe_attribute(obj, attr, value):
            self.safe.add(key)
        return key in self.safe


@lru_cache
def _compiled(text: str) -> Template:
    def raise_exception(message: str) -> None:
        raise TemplateError(message)

    def tojson(value: Any, *arguments: Any, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts keys."""
        names = ("ensure_ascii", "indent", "separators", "sort_keys")
        options = {"ensure_ascii": False} | dict(zip(names, arguments, strict=False)) | options
        return json.dumps(value, **{name: options[name] for name in names if name in options})

    def mapping(*pairs: Any, **values: Any) -> dict[Any, Any]:
        """The class itself would lend its methods that change a dictionary."""
        return dict(*pairs, **values)

    vars(mapping)["fromkeys"] = dict.fromkeys
    jinja = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation])
    jinja.filters.update({"tojson": tojson, _DEADLINES: _check_time})
    jinja.globals.update(raise_exception=raise_exception, dict=mapping, namespace=_PublicNames)
    jinja.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    tree = jinja.parse(text)
    for loop in list(tree.find_all(nodes.For)):
        check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), _DEADLINES, [], [], None, None))
        loop.body.insert(0, check.set_lineno(loop.lineno))
    return jinja.from_string(tree.set_environment(jinja))  # type: ignore[arg-type]
