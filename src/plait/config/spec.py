"""A model, described from its config files before anything is built, whether or not plait can serve it."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal

from plait.config.engine import EngineConfig
from plait.config.families import Family
from plait.config.fields import Fields
from plait.config.heads import Heads
from plait.config.kinds import ATTENDING, CHUNKED, FULL, RECURRENT, SLIDING, Kind
from plait.config.latent import Indexer, LatentShape
from plait.config.memory import token_bytes
from plait.config.pooling import Mode, Pooling, read_pooling
from plait.config.quantization import Quantization
from plait.config.recurrent import OtherRule
from plait.config.rope import Rope, read_rope
from plait.config.routing import Routing
from plait.config.states import FP8, DeltaShape, GramShape, Paged, SharedFrom, State, Windowed
from plait.config.task import Media, Task


@dataclass(frozen=True, repr=False)
class ModelSpec:
    """What a checkpoint's config files say. docs/inspect.md lists the attributes that are public."""

    architecture: str
    task: Task
    dtype: str
    fp8_cache: bool  # of keys, values and latents; recurrent state keeps its own types
    context_length: int
    vocab_size: int  # 0 if the config does not say
    hidden_size: int
    causal: bool
    assists: bool  # it drafts from its target's caches, stores nothing and cannot run alone
    kinds: tuple[Kind, ...]  # of each layer, as are the two below
    layer_heads: tuple[Heads | None, ...]
    owners: tuple[int, ...]  # the layer whose cache it reads
    blocks: int  # how often a token attends in each layer
    window: int  # of the sliding layers; 0 if they see the whole context
    chunk: int
    latent: LatentShape | None
    indexer: Indexer | None
    recurrent: DeltaShape | OtherRule | None
    media: Media
    quantization: Quantization | None
    eos_token_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, Any]
    family: str | None  # the name of the one that builds it
    kin: Family  # that family, or else the one whose conventions it follows
    folder: Path
    top: Fields
    fields: Fields  # the text config, for the keys that only this family reads
    resolved: Mapping[str, Any]  # all of the config, for transformers
    ranks: int = 1  # `layer_heads` and `layers` are of one among so many
    follows: int = 0  # if this is a checkpoint's prediction layer: the number of layers of the model itself
    fitted_layers: tuple[tuple[State, ...], ...] | None = None  # an assistant's, once it has a target

    @classmethod
    def from_pretrained(cls, model_path: str | os.PathLike[str], **options: Any) -> "ModelSpec":
        """Of a folder or a hub id, under the options that `Engine` takes. It reads no weights and runs no code."""
        from plait.config.describe import describe_named

        return describe_named(EngineConfig.parse({"model_path": model_path, **options}))

    def to_dict(self) -> dict[str, Any]:
        """The facts that `plait inspect --json` prints."""
        from plait.config.facts import facts

        return facts(self)

    def __repr__(self) -> str:
        return f"ModelSpec({self.architecture!r}, {self.task}, {self.dtype}, context {self.context_length})"

    @property
    def attention(self) -> Literal["mha", "mla"]:
        return "mla" if self.latent else "mha"

    @property
    def multimodal(self) -> bool:
        return self.media.images or self.media.audio

    @property
    def sliding_window(self) -> int | None:
        return self.window if SLIDING in self.effective_kinds else None

    @property
    def kv_bytes_per_token(self) -> int:
        """What one more token adds, once past every window."""
        paged = (state for states in self.layers for state in states if isinstance(state, Paged))
        return 0 if self.assists else sum(token_bytes(state, self.dtype) for state in paged)

    @property
    def effective_kinds(self) -> tuple[Kind, ...]:
        """A layer whose window holds the whole context is a full one, but keeps its own heads and rotation."""
        return tuple(FULL if kind == SLIDING and not self.window else kind for kind in self.kinds)

    @property
    def layer_counts(self) -> dict[str, int]:
        counts = Counter(self.effective_kinds)
        attending = {kind.removesuffix("_attention"): counts[kind] * self.blocks for kind in ATTENDING}
        return {**attending, RECURRENT: counts[RECURRENT]}

    @property
    def heads(self) -> int:
        return max((heads.query for heads in self.layer_heads if heads), default=0)

    @property
    def sinks(self) -> tuple[Kind, ...]:
        """The kinds of layer whose heads each have a learned logit in the softmax's denominator."""
        keys = {FULL: "add_full_attention_sink_bias", SLIDING: "add_swa_attention_sink_bias"}
        return tuple(kind for kind, key in keys.items() if kind in self.kinds and self.fields.flag(key))

    @cached_property
    def layers(self) -> tuple[tuple[State, ...], ...]:
        """Each layer's states. Until it is fitted to a target, an assistant declares what it expects to read."""
        return self.fitted_layers or tuple(map(self._states, range(len(self.kinds))))

    def _states(self, layer: int) -> tuple[State, ...]:
        kind, heads = self.kinds[layer], self.layer_heads[layer]
        if kind == RECURRENT and self.recurrent:
            return (self.recurrent.state.split(self.ranks),)
        if heads is None or not (self.causal or self.architecture.endswith("ForCausalLM")):  # an encoder keeps nothing
            return ()
        if self.owners[layer] != layer:
            return (SharedFrom(self.owners[layer]),) * self.blocks
        if self.latent:
            paged = self.latent.state
        elif heads.key_dim == heads.value_dim:
            paged = Paged(heads.kv, heads.key_dim)
        else:
            paged = Paged(heads.kv, heads.key_dim + heads.value_dim, planes=1)
        window = {SLIDING: self.window, CHUNKED: self.chunk}.get(kind)
        paged = replace(paged, dtype=FP8 if self.fp8_cache else None)
        state = Windowed(paged.heads, paged.head_dim, window, paged.planes, paged.dtype) if window else paged
        return (state, *([self.indexer.state] if self.indexer and self.indexer.present[layer] else [])) * self.blocks

    def split(self, ranks: int) -> "ModelSpec":
        """As one of so many ranks holds it. A latent is whole on each."""
        return replace(self, ranks=ranks, layer_heads=tuple(heads and heads.split(ranks) for heads in self.layer_heads))

    # Only building the model needs the rest, which raise ConfigError for what plait cannot build.

    @cached_property
    def ropes(self) -> tuple[Rope | None, ...]:
        rope_of = cache(partial(read_rope, self.fields, self.kin.rotates_part, self.context_length))
        return tuple(
            rope_of(kind, self.latent.rotary_dim if self.latent else heads.key_dim) if heads and self.causal else None
            for kind, heads in zip(self.kinds, self.layer_heads, strict=True)
        )

    @cached_property
    def routing(self) -> Routing | None:
        if routing := self.kin.routing(self.fields) if self.family and self.kin.routing else None:
            routing.check(self.fields)
        return routing

    @cached_property
    def grams(self) -> GramShape | None:
        return self.kin.grams(self.fields, self.vocab_size, self.hidden_size) if self.kin.grams else None

    @property
    def reads_ids(self) -> bool:
        """Whether a token's id matters beside its embedding."""
        return bool(self.grams or self.fields.count("hidden_size_per_layer_input"))

    @cached_property
    def pooling(self) -> Pooling:
        if self.task == "classify":
            return Pooling(("lasttoken" if self.causal else "cls",))
        of_encoder: Mode = "mean" if self.fields.says("use_bidirectional_attention") else "cls"
        return read_pooling(self.folder, self.kin.embeds_by or ("lasttoken" if self.causal else of_encoder))

    @property
    def pools_in_chunks(self) -> bool:
        """Whether a prompt to encode may be cut into chunks, and share prefixes."""
        return self.causal and self.pooling.modes == ("lasttoken",)

    @property
    def read_token(self) -> Literal["first", "last"] | None:
        """The only one of a prompt whose hidden state is read, if there is such a one."""
        if self.pooling.modes == ("lasttoken",):
            return "last"
        return "first" if self.pooling.modes == ("cls",) and not self.causal else None
