"""One module a family, holding its `FAMILY`. The module of the same name in `plait.models` builds it."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from plait.config.fields import Fields
from plait.config.routing import Routing
from plait.config.states import DeltaShape


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    defaults: Mapping[str, Any]  # for keys that a config leaves out
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # shapes to benchmark without a download
    recurrent: Callable[[Fields], DeltaShape] | None = None  # reads the shape of its recurrent layers
    latent: bool = False  # whether its attention caches a latent
    blocks: int = 1  # of attention in each layer
    routing: Callable[[Fields], Routing | None] | None = None  # reads how tokens reach its experts
    predicts: bool = False  # whether its checkpoints may have a multi-token prediction layer, to draft with
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns of tensors' other names, and their usual ones
    rotates_part: bool = False  # whether `partial_rotary_factor` applies to every rope type
    large_activations: bool = False  # they may overflow float16
    needs_bos: bool = False  # raw text must open with it, whatever the tokenizer's files say
    assists: tuple[str, ...] = ()  # the families that it drafts for, from their caches; it cannot run alone
    outer_keys: tuple[str, ...] = ()  # that it reads from around a nested text config


_STRANGER = Family((), {})
_OTHER_HEAD = re.compile(r"(Text)?(Model|ForSequenceClassification)$")


@cache
def all_families() -> dict[str, Family]:
    return {module.name: import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)}


def find_family(architecture: str) -> str | None:
    """A decoder's family also builds it with no output layer, and as a classifier."""
    names = {architecture, _OTHER_HEAD.sub("ForCausalLM", architecture)}
    return next((name for name, family in all_families().items() if not names.isdisjoint(family.architectures)), None)


def find_kin(architecture: str, model_type: str) -> Family:
    """The family whose defaults hold. A module is named after its `model_type`."""
    return all_families().get(find_family(architecture) or model_type.removesuffix("_text"), _STRANGER)
