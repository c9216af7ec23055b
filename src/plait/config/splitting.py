"""The numbers of ranks that a model can be split over."""

from collections.abc import Callable, Iterator, Sequence

from plait.config.families.longcat_flash import gram_shape
from plait.config.spec import ModelSpec
from plait.config.states import DeltaShape
from plait.protocol.errors import ConfigError
from plait.protocol.limits import MOST_RANKS


def divides(spec: ModelSpec, ranks: int) -> bool:
    return all(holds(ranks) for holds, _ in _rules(spec, "the"))


def check_split(ranks: int, model: ModelSpec, drafters: Sequence[ModelSpec] = ()) -> None:
    """`drafters` must be split as the model is."""
    rules = [*_rules(model, "the model's"), *(rule for spec in drafters for rule in _rules(spec, "the drafter's"))]
    for holds, what in rules:
        if not holds(ranks):
            sizes = [str(size) for size in range(1, MOST_RANKS + 1) if all(rule(size) for rule, _ in rules)]
            raise ConfigError(f"tp_size {ranks} cannot split {what}; use {', '.join(sizes)}.")


def _rules(spec: ModelSpec, whose: str) -> Iterator[tuple[Callable[[int], bool], str]]:
    for heads in dict.fromkeys(filter(None, spec.layer_heads)):
        yield (
            heads.divides,
            f"{whose} {heads.query} query heads and {heads.kv} KV heads: "
            "it must divide the first, and divide or be a multiple of the second",
        )
    if isinstance(rule := spec.recurrent, DeltaShape):
        yield (
            lambda ranks: rule.key_heads % ranks == 0,
            f"{whose} {rule.key_heads} recurrent heads, which it must divide",
        )
    if grams := gram_shape(spec.fields, spec.vocab_size, spec.hidden_size):
        tables = len(grams.heights)
        yield lambda ranks: ranks <= tables, f"{whose} {tables} n-gram tables, since each rank takes whole ones"
