"""Finds the code that transformers would run for a model, by reading it: importing it takes seconds, and torch."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from plait.config.spec import ModelSpec

# The second is for a model that only wraps another.
_OUTSIDE_ATTENTION = re.compile(rb"ALL_ATTENTION_FUNCTIONS|_supports_attention_backend = True")


@dataclass(frozen=True)
class ModelCode:
    remote: str | None  # the class in the checkpoint's own code, as `auto_map` names it
    takes_attention: bool


def find_model_code(spec: ModelSpec) -> ModelCode | None:
    definition = f"\nclass {spec.architecture}(".encode(errors="replace")
    for path in _candidates(spec):
        if definition in (source := path.read_bytes()):
            return ModelCode(None, bool(_OUTSIDE_ATTENTION.search(source)))
    head = {"generate": ["AutoModelForCausalLM"], "classify": ["AutoModelForSequenceClassification"]}.get(spec.task, [])
    remote = spec.top.section("auto_map").read(str, *head, "AutoModel", "AutoModelForCausalLM", default=None)
    if remote is None:
        return None
    sources = [path.read_bytes() for path in spec.folder.glob("*.py")]  # a hub's have not been fetched
    return ModelCode(remote, not sources or any(map(_OUTSIDE_ATTENTION.search, sources)))


def _candidates(spec: ModelSpec) -> list[Path]:
    """A model's package is named like the start of its architecture, or of its `model_type`."""
    package = find_spec("transformers")
    if package is None or package.origin is None:
        return []
    names = _plain(spec.architecture), _plain(spec.top.read(str, "model_type", default=""))
    folders = (Path(package.origin).parent / "models").iterdir()
    likely = (folder for folder in folders if any(name.startswith(_plain(folder.name)) for name in names))
    return [path for folder in likely for path in folder.glob("modeling_*.py")]


def _plain(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())
