"""Everything that an engine will build, described and checked before torch is imported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import msgspec

from plait.config.drafter import Speculation, fitted, prediction_layer, read_wishes, settle
from plait.config.engine import EngineConfig
from plait.config.memory import MemoryPlan, plan_memory
from plait.config.source import ModelSource, find_model
from plait.config.spec import ModelSpec, describe
from plait.protocol.errors import ConfigError


@dataclass(frozen=True)
class Part:
    source: ModelSource
    spec: ModelSpec
    drafts: bool = False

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
        spec = self.target.spec
        return plan_memory(spec.layers, spec.dtype, self.drafter.spec.layers if self.drafter else ())


def draw_up(config: EngineConfig, found: Sequence[ModelSource] = ()) -> Blueprint:
    """`found` are the parts' sources, if another process has already looked for them."""
    wishes = read_wishes(config)
    source = found[0] if found else find_model(config.model_path)
    spec = describe(source.folder, config)
    if spec.assists:
        raise ConfigError(
            f"{source.name} is an assistant, which cannot run alone; "
            "give it as speculative_draft_model_path, and its target as the model."
        )
    target = Part(source, spec)
    if wishes is None or wishes.named == "NGRAM":
        return Blueprint(config, (target,), settle(wishes, spec, None) if wishes else None)
    with _about_the_drafter():
        drafter = spec
        if wishes.path is not None:
            source = found[1] if found else find_model(wishes.path)
        if wishes.named != "NEXTN" or not source.folder.samefile(target.source.folder):
            own = msgspec.structs.replace(config, dtype=spec.dtype, context_length=None, json_model_override_args={})
            drafter = describe(source.folder, own)
        if wishes.named == "NEXTN":
            drafter = prediction_layer(drafter) or drafter
        if wishes.path is None and not drafter.follows:
            raise ConfigError(
                f"plait reads no multi-token prediction layer of a {spec.architecture}; "
                "give speculative_draft_model_path, or use NGRAM."
            )
        part = Part(source, fitted(drafter, spec), drafts=True)
    return Blueprint(config, (target, part), settle(wishes, spec, drafter))


@contextmanager
def _about_the_drafter() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"The drafter cannot be used: {error}") from None
