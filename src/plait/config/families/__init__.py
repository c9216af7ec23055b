"""What sets each family apart before it is built. A module holds a `Family`, and those of its close relatives."""

import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from plait.config.fields import Fields
from plait.config.pooling import Mode
from plait.config.routing import Routing
from plait.config.states import DeltaShape, GramShape

# Defaults for what no config says, put as the fields that would say it.
ENCODER = {"is_causal": False}
PADDED_POSITIONS = {**ENCODER, "positions_follow_padding": True}
SINKS = {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": True}


@dataclass(frozen=True)
class Family:
    name: str  # its `model_type`
    architectures: tuple[str, ...]
    defaults: Mapping[str, Any]  # for keys that a config leaves out
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)  # more, which only a nested config may leave out
    built_as: str | None = None  # the module of `plait.models` that builds it, if not the one of its name
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # shapes to benchmark without a download
    recurrent: Callable[[Fields], DeltaShape] | None = None  # reads the shape of its recurrent layers
    routing: Callable[[Fields], Routing | None] | None = None  # reads how tokens reach its experts
    grams: Callable[[Fields, int, int], GramShape | None] | None = None  # likewise; takes the vocabulary and the width
    latent: bool = False  # whether its attention caches a latent
    blocks: int = 1  # of attention in each layer
    predicts: bool = False  # whether its checkpoints may have a multi-token prediction layer, to draft with
    embeds_by: Mode | None = None  # if it is made for embeddings alone: how it pools
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns of tensors' other names, and their usual ones
    rotates_part: bool = False  # whether `partial_rotary_factor` applies to every rope type
    large_activations: bool = False  # they may overflow float16
    needs_bos: bool = False  # raw text must open with it, whatever the tokenizer's files say
    assists: tuple[str, ...] = ()  # the families that it drafts for, from their caches; it cannot run alone
    outer_keys: tuple[str, ...] = ()  # that it reads from around a nested text config


_STRANGER = Family("", (), {})
_OTHER_HEAD = re.compile(r"(Text)?(Model|ForSequenceClassification)$")


@cache
def all_families() -> dict[str, Family]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {own.name: own for module in modules for own in vars(module).values() if isinstance(own, Family)}


def all_presets() -> dict[str, dict[str, Any]]:
    """Each as a whole config."""
    return {
        name: {"architectures": family.architectures[:1], **shape}
        for family in all_families().values()
        for name, shape in family.presets.items()
    }


def find_family(architecture: str) -> str | None:
    """A decoder's family also builds it with no output layer, and as a classifier."""
    names = {architecture, _OTHER_HEAD.sub("ForCausalLM", architecture)}
    return next((name for name, family in all_families().items() if not names.isdisjoint(family.architectures)), None)


def find_kin(architecture: str, model_type: str) -> Family:
    """The family whose defaults hold."""
    return all_families().get(find_family(architecture) or model_type.removesuffix("_text"), _STRANGER)
