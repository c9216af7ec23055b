"""The options for speculation, and whether a drafter fits its target."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec

from plait.config.engine import EngineConfig, json_option
from plait.config.kinds import SLIDING, sliding_window
from plait.config.prediction import declared_layers, prediction_spec
from plait.config.rope import longer_context_allowed
from plait.config.spec import ModelSpec
from plait.config.states import Borrowed, Recurrent, SharedFrom, stored_state
from plait.protocol.errors import ConfigError, checked, shown, unknown_name
from plait.protocol.limits import MAX_DRAFTS, Drafts

Algorithm = Literal["NGRAM", "STANDALONE", "FROZEN_KV_MTP", "NEXTN"]

_SHORTEST_MATCH, _LONGEST_MATCH = 3, 16  # tokens; shorter matches are mostly chance
_ALGORITHMS: dict[str, Algorithm] = {"NGRAM": "NGRAM", "STANDALONE": "STANDALONE", "DRAFT_MODEL": "STANDALONE"}
_ALGORITHMS["FROZEN_KV_MTP"] = "FROZEN_KV_MTP"
_ALGORITHMS |= dict.fromkeys(("NEXTN", "EAGLE", "MTP"), "NEXTN")
_ALGORITHMS |= {f"{name}_MTP": "NEXTN" for name in ("DEEPSEEK", "GLM4_MOE", "QWEN3_NEXT", "QWEN3_5")}  # vLLM's
_ADAPTIVE_DEPTH: dict[Algorithm, int] = {"NGRAM": 11, "STANDALONE": 7, "FROZEN_KV_MTP": 7, "NEXTN": 5}
_Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFTS)]
_VLLM_KEYS: dict[str, tuple[str, Any]] = {
    "method": ("algorithm", str),
    "model": ("path", str),
    "revision": ("revision", str),
    "num_speculative_tokens": ("steps", _Length),
    "prompt_lookup_min": ("shortest_match", _Length),
    "prompt_lookup_max": ("longest_match", _Length),
}


@dataclass(frozen=True)
class Wishes:
    """The options under either engine's names, before any checkpoint has been read."""

    algorithm: str | None = None
    path: str | None = None
    steps: int | None = None
    tokens: int | None = None  # with the root
    branches: int | None = None
    revision: str | None = None
    shortest_match: int | None = None
    longest_match: int | None = None

    @property
    def named(self) -> Algorithm | None:
        return _ALGORITHMS.get((self.algorithm or "").upper())


@dataclass(frozen=True)
class Speculation:
    algorithm: Algorithm
    drafts: Drafts
    matches: range  # the lengths of the suffixes that a lookup searches for


def read_wishes(config: EngineConfig) -> Wishes | None:
    wishes = Wishes(
        config.speculative_algorithm,
        config.speculative_draft_model_path,
        config.speculative_num_steps,
        config.speculative_num_draft_tokens,
        config.speculative_eagle_topk,
        config.speculative_draft_model_revision,
    )
    if given := json_option("speculative_config", config.speculative_config):
        if wishes != Wishes():
            raise ConfigError("speculative_config replaces the other speculative options; give one or the others.")
        for key, value in given.items():
            if key not in _VLLM_KEYS:
                raise ConfigError(unknown_name("key of speculative_config", key, _VLLM_KEYS))
            name, kind = _VLLM_KEYS[key]
            wishes = replace(
                wishes, **{name: checked(f"{key!r} in speculative_config", value, kind | None, ConfigError)}
            )
    if wishes == Wishes():
        return None
    if wishes.revision is not None and wishes.path is None:
        raise ConfigError("The drafter's revision belongs to a checkpoint; give speculative_draft_model_path too.")
    if wishes.algorithm is None:
        if wishes.path is None:
            raise ConfigError(
                "No drafter was named; give speculative_draft_model_path, or the algorithm NGRAM or NEXTN."
            )
    elif (algorithm := wishes.named) is None:
        raise ConfigError(
            f"The speculative algorithm {shown(wishes.algorithm)} is not supported; use NGRAM, STANDALONE or NEXTN."
        )
    elif algorithm == "NGRAM" and wishes.path is not None:
        raise ConfigError("NGRAM drafts from the request's own tokens; leave out the draft model, or the algorithm.")
    elif algorithm not in ("NGRAM", "NEXTN") and wishes.path is None:
        raise ConfigError(f"{wishes.algorithm} needs a drafter's checkpoint; give speculative_draft_model_path.")
    return wishes


def settle(wishes: Wishes, target: ModelSpec, drafter: ModelSpec | None) -> Speculation:
    algorithm: Algorithm = "NGRAM"
    if drafter:
        algorithm = "FROZEN_KV_MTP" if drafter.assists else "NEXTN" if drafter.follows else "STANDALONE"
    if drafter and wishes.named not in (None, algorithm, "NEXTN" if drafter.assists else None):
        raise ConfigError(
            f"{wishes.algorithm} cannot draft with a {drafter.architecture}; use {algorithm}, or name no algorithm."
        )
    if drafter and (wishes.shortest_match or wishes.longest_match):
        raise ConfigError("prompt_lookup_min and prompt_lookup_max are for the method ngram; leave them out.")
    if not drafter and wishes.branches not in (None, 1):
        raise ConfigError("NGRAM drafts chains; leave out speculative_eagle_topk, or use a draft model.")
    longest = wishes.longest_match or max(_LONGEST_MATCH, wishes.shortest_match or 0)
    if not (matches := range(wishes.shortest_match or min(_SHORTEST_MATCH, longest), longest + 1)):
        raise ConfigError("prompt_lookup_min is more than prompt_lookup_max; lower it.")
    drafts = _shape(wishes, _ADAPTIVE_DEPTH[algorithm])
    reach = _reach(target, drafter) if drafter else target.context_length
    stateful = algorithm in ("STANDALONE", "NEXTN")
    return Speculation(algorithm, msgspec.structs.replace(drafts, stateful=stateful, reach=reach), matches)


def prediction_layer(spec: ModelSpec) -> ModelSpec | None:
    """The first of a checkpoint's own, if its family has any. Unless the config denies it, the tensors decide."""
    if spec.kin.predicts and declared_layers(spec) == 0:
        raise ConfigError(f"{spec.fields.origin} says that it has no multi-token prediction layer; use NGRAM.")
    return prediction_spec(spec) if spec.kin.predicts else None


def _shape(wishes: Wishes, adaptive_depth: int) -> Drafts:
    branches, steps, tokens = wishes.branches or 1, wishes.steps, wishes.tokens
    depth = min(adaptive_depth, MAX_DRAFTS // branches)
    if tokens is not None:  # a tree is pruned to that size, and may be deeper than it is full
        depth = max(min(depth, tokens - 1), (tokens - 1) // branches)
    depth = steps or depth
    asked = f"speculative_eagle_topk={branches}" + (f" and {steps} steps" if steps else "")
    if (depth - 1) * branches > MAX_DRAFTS or (tokens is None and depth * branches > MAX_DRAFTS):
        raise ConfigError(f"{asked} make more than {MAX_DRAFTS} drafts; lower either.")
    least, most = 1 + max(depth, branches), 1 + branches + (depth - 1) * branches**2
    if tokens is not None and not least <= tokens <= most:
        span = str(least) if least == most else f"{least} to {min(most, MAX_DRAFTS + 1)}"
        choices = span if steps else f"{least} or more"
        raise ConfigError(f"speculative_num_draft_tokens cannot be {tokens} with {asked}; give {choices}, or none.")
    count = tokens - 1 if tokens else depth * branches
    return Drafts(depth=depth, most=count, branches=branches, adaptive=steps is None)


def _reach(target: ModelSpec, drafter: ModelSpec) -> int:
    if drafter.context_length >= target.context_length or longer_context_allowed():
        return target.context_length
    logging.getLogger(__name__).warning(
        "The drafter was made for %d tokens and its target for %d, so longer sequences get no drafts.",
        drafter.context_length,
        target.context_length,
    )
    return drafter.context_length


def fitted(drafter: ModelSpec, target: ModelSpec) -> ModelSpec:
    """The drafter as it is built beside this target."""
    for what, own, theirs in _must_agree(drafter, target):
        if own != theirs:
            raise ConfigError(
                f"its {what} is {own} and the target's is {theirs}; use a drafter that was made for this model."
            )
    layers = None
    if drafter.assists:
        owners = [_owner(target, kind) for kind in drafter.kinds]
        layers = tuple((Borrowed(owner, stored_state(target.layers, owner)),) for owner in owners)
    return replace(drafter, fitted_layers=layers, context_length=target.context_length, fp8_cache=target.fp8_cache)


def _must_agree(drafter: ModelSpec, target: ModelSpec) -> Iterator[tuple[str, object, object]]:
    if drafter.assists and target.family not in drafter.kin.assists:
        raise ConfigError(f"a {drafter.architecture} cannot assist a {target.architecture}; use its own target.")
    yield "vocabulary size", drafter.vocab_size, target.vocab_size
    if drafter.follows:
        yield "hidden_size", drafter.hidden_size, target.hidden_size
    if not drafter.assists:
        return
    yield "width (backbone_hidden_size)", drafter.fields.size("backbone_hidden_size"), target.hidden_size
    for layer, kind in enumerate(drafter.kinds):
        owner = _owner(target, kind)
        own, theirs = stored_state(drafter.layers, layer), stored_state(target.layers, owner)
        assert not isinstance(own, Recurrent) and not isinstance(theirs, Recurrent)
        yield f"head size in {kind} layers", own.head_dim, theirs.head_dim
        yield f"number of KV heads in {kind} layers", own.heads, theirs.heads
        if kind == SLIDING:
            yield "sliding_window", sliding_window(drafter.fields), sliding_window(target.fields)
        if drafter.ropes[layer] != target.ropes[owner]:
            raise ConfigError(f"its rope settings for {kind} layers differ from the target's; make them the same.")


def _owner(target: ModelSpec, kind: str) -> int:
    """The target's last layer of this kind that stores its own keys."""
    for layer in reversed(range(len(target.layers))):
        if target.kinds[layer] == kind and not isinstance(target.layers[layer][0], SharedFrom):
            return layer
    raise ConfigError(f"it has {kind} layers and the target has none; use a drafter that was made for this model.")
