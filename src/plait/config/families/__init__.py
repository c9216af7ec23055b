"""One module a family, holding its `FAMILY`. The module of the same name in `plait.models` builds it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from plait.config.fields import Fields
from plait.config.routing import Routing
from plait.config.states import DeltaShape
from plait.protocol.errors import ConfigError, shown


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    defaults: Mapping[str, Any]  # for keys that a config leaves out; null does not take the default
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


def all_families() -> dict[str, Family]:
    return {module.name: import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)}


def find_family(architecture: str) -> tuple[str, Family]:
    families = all_families()
    for name, family in families.items():
        if architecture in family.architectures:
            return name, family
    served = ", ".join(known for family in families.values() if not family.assists for known in family.architectures)
    raise ConfigError(f"The architecture {shown(architecture)} is not supported; use a model that is one of {served}.")
