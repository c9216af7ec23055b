"""Everything that an engine will build, described and checked before torch is imported."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from plait.config.describe import describe
from plait.config.drafter import Speculation, Wishes, fitted, prediction_layer, read_wishes, settle
from plait.config.engine import EngineConfig
from plait.config.memory import MemoryPlan, plan_memory
from plait.config.source import ModelSource, find_model
from plait.config.spec import ModelSpec
from plait.config.support import check_split, choose_implementation, divides
from plait.protocol.errors import ConfigError

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    source: ModelSource
    spec: ModelSpec
    fallback: str | None = None  # why transformers' layers serve it
    drafts: bool = False
    ranks: int = 1  # that each hold a share of it

    def errors(self) -> AbstractContextManager[None]:
        """Says which model an error is about."""
        return _about_the_drafter() if self.drafts else nullcontext()


@dataclass(frozen=True)
class Blueprint:
    config: EngineConfig
    parts: tuple[Part, ...]
    speculation: Speculation | None = None

    @property
    def target(self) -> Part:
        return self.parts[0]

    @property
    def drafter(self) -> Part | None:
        """A lookup has none."""
        return self.parts[1] if len(self.parts) > 1 else None

    @property
    def memory(self) -> MemoryPlan:
        """Of each rank."""
        target, *drafter = (part.spec.split(part.ranks).layers for part in self.parts)
        return plan_memory(target, self.target.spec.dtype, *drafter)

    @property
    def recipe(self) -> "Recipe":
        return Recipe(self.config, [(p.source.name, str(p.source.folder), p.source.on_hub) for p in self.parts])


class Recipe(msgspec.Struct, frozen=True):
    """All that another process needs to draw up the same blueprint."""

    config: EngineConfig
    sources: list[tuple[str, str, bool]]  # of the parts: the name, the folder, whether it is on the hub

    def draw_up(self) -> Blueprint:
        downloads = self.config.download_dir
        return draw_up(self.config, [ModelSource(name, Path(at), hub, downloads) for name, at, hub in self.sources])


def draw_up(config: EngineConfig, found: Sequence[ModelSource] = ()) -> Blueprint:
    """`found` are the parts' sources, if another process has already looked for them."""
    wishes = read_wishes(config)
    target = _part(found[0] if found else find_model(config.model_path, config.revision, config.download_dir), config)
    source, spec = target.source, target.spec
    if spec.assists:
        raise ConfigError(
            f"{source.name} is an assistant, which cannot run alone; "
            "give it as speculative_draft_model_path, and its target as the model."
        )
    if wishes and spec.task != "generate":
        raise ConfigError(f"{source.name} does not generate, so it has no use for a drafter; leave those options out.")
    if wishes is None or wishes.named == "NGRAM":
        check_split(target.ranks, spec)
        return Blueprint(config, (target,), settle(wishes, spec, None) if wishes else None)
    with _about_the_drafter():
        if wishes.path is not None:
            source = found[1] if found else find_model(wishes.path, wishes.revision, config.download_dir)
        part = _drafter(source, wishes, target, config.trust_remote_code)
        drafter, part = part.spec, replace(part, spec=fitted(part.spec, spec))
    # A draft model that is not made for its target may have other heads, and is then whole on every rank.
    check_split(target.ranks, spec, [drafter] * bool(drafter.assists or drafter.follows))
    part = replace(part, ranks=target.ranks if divides(drafter, target.ranks) and not part.fallback else 1)
    return Blueprint(config, (target, part), settle(wishes, spec, drafter))


def _drafter(source: ModelSource, wishes: Wishes, target: Part, trust_remote_code: bool) -> Part:
    part = target
    if wishes.named != "NEXTN" or not source.folder.samefile(target.source.folder):
        own = EngineConfig(model_path=source.name, dtype=target.spec.dtype, trust_remote_code=trust_remote_code)
        part = _part(source, own, drafts=True)
    spec, rounding = part.spec, target.spec.quantization
    if spec.task != "generate":
        raise ConfigError(f"{source.name} does not generate text; use a model that does.")
    if wishes.named == "NEXTN" and not part.fallback:
        spec = prediction_layer(spec) or spec
    if wishes.path is None and not spec.follows:
        raise ConfigError(
            f"plait reads no multi-token prediction layer of a {target.spec.architecture}; "
            "give speculative_draft_model_path, or use NGRAM."
        )
    if target.fallback and (spec.assists or spec.follows):
        raise ConfigError("it needs plait's own layers in its target; leave out model_impl, or use NGRAM.")
    if rounding and rounding.at_load and not (part.fallback or spec.assists):
        # Or a draft model could be slower than its rounded target.
        spec = replace(spec, quantization=spec.quantization or rounding)
    return Part(source, spec, part.fallback, drafts=True)


def _part(source: ModelSource, config: EngineConfig, drafts: bool = False) -> Part:
    described = describe(source.folder, config)
    support = choose_implementation(described, config)
    # Under LongRoPE, a drafter takes the factors for its target's context.
    spec = described if drafts and not support.fallback else support.spec
    if spec.context_length < described.context_length and not support.fallback:
        _LOG.warning(
            "The context is %d tokens, with LongRoPE's short factors. For up to %d, give context_length.",
            spec.context_length,
            described.context_length,
        )
    if spec.dtype == "float16" and spec.kin.large_activations:
        _LOG.warning("%s can overflow float16 and then writes nonsense; use bfloat16.", spec.architecture)
    return Part(source, spec, support.fallback, drafts, config.tp_size)


@contextmanager
def _about_the_drafter() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"The drafter cannot be used: {error}") from None
