"""Which layers see every token, a window or a chunk, which are recurrent, and which remember nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Literal

from plait.config.fields import Fields
from plait.protocol.errors import ConfigError, shown

Kind = Literal["full_attention", "sliding_attention", "chunked_attention", "recurrent", "mlp", "moe"]
FULL: Kind = "full_attention"
SLIDING: Kind = "sliding_attention"
CHUNKED: Kind = "chunked_attention"
RECURRENT: Kind = "recurrent"
MLP: Kind = "mlp"  # and nothing else, as in the next
MOE: Kind = "moe"
ATTENDING = (FULL, SLIDING, CHUNKED)

_MOST_LAYERS = 512
_LISTS = ("layer_types", "layers_block_type")
_SPARSE = ("deepseek_sparse_attention", "indexed_attention")
_WORDS: dict[str, Kind] = {
    **dict.fromkeys((FULL, "attention", "attn", *_SPARSE), FULL),
    **dict.fromkeys((SLIDING, "swa"), SLIDING),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "jet"), RECURRENT),
    **{kind: kind for kind in (CHUNKED, MLP, MOE)},
}


def layer_kinds(text: Fields, doubled: bool) -> tuple[Kind, ...]:
    """If a layer is `doubled`, `num_hidden_layers` may count its halves."""
    keys = ("num_hidden_layers",) * (not doubled) + ("num_layers", "n_layer", "n_layers", "decoder_layers")
    listed = text.key(*_LISTS, "hybrid_override_pattern")
    if listed and not text.key(*keys):
        layers = len(text.read(list[str] if listed in _LISTS else str, listed, least=1, most=_MOST_LAYERS))
    else:
        layers = text.size(*keys, most=_MOST_LAYERS)
    kinds = next(kinds for rule in _RULES if (kinds := rule(text, layers)))
    if text.has("block_configs"):
        blocks = (block.section("attention") for block in text.sections("block_configs", layers))
        absent = (block.flag("no_op") or block.flag("replace_with_linear") for block in blocks)
        return tuple(MLP if gone else kind for kind, gone in zip(kinds, absent, strict=True))
    return tuple(kinds)


def sliding_window(text: Fields) -> int:
    """0 if there is none."""
    if text.has(key := "efficient_attention_config") and "swa" in text.read(list[str], *_LISTS, default=()):
        return text.section(key).section("swa").size("window_size")  # whatever the model that it was made from had
    own = text.limit("sliding_window_size", "sliding_window", "window_size")
    return own or text.section(key).section("swa").limit("window_size")


def sparse_list(text: Fields) -> str | None:
    """The key of a list that calls some layers sparse. They count as full."""
    return None if set(_SPARSE).isdisjoint(text.read(list[str], *_LISTS, default=())) else text.key(*_LISTS)


def _spelt(text: Fields, key: str, words: Iterable[Any], meanings: Mapping[Any, Kind]) -> list[Kind]:
    try:
        return [meanings[word] for word in words]
    except KeyError as error:
        raise ConfigError(
            f"{key!r} in {text.origin} has {shown(error.args[0])}, a kind of layer that plait does not know; "
            f"it knows {', '.join(map(str, meanings))}."
        ) from None


def _one_each(key: str, form: Any, meanings: Mapping[Any, Kind]) -> Callable[[Fields, int], list[Kind]]:
    return lambda text, layers: _spelt(text, key, text.each(form, key, layers), meanings) if text.has(key) else []


def _picked(text: Fields, key: str, layers: int, picked: Kind, others: Kind, first: int = 0) -> list[Kind]:
    """From a list of layers' numbers, which count from `first`."""
    numbers = text.read(list[int], key)
    if len(set(numbers)) < len(numbers) or not all(first <= number < first + layers for number in numbers):
        raise ConfigError(
            f"{key!r} in {text.origin} is {shown(numbers)}; it must name different layers, from {first} to "
            f"{first + layers - 1}."
        )
    return [picked if layer + first in numbers else others for layer in range(layers)]


def _every(interval: int, layers: int, others: Kind) -> list[Kind]:
    return [others if (layer + 1) % interval else FULL for layer in range(layers)]


def _delta_layers(text: Fields, layers: int) -> list[Kind]:
    linear = text.section("linear_attn_config")
    if linear.has("kda_layers"):
        return _picked(linear, "kda_layers", layers, RECURRENT, FULL, first=1)
    interval = text.size("full_attention_interval", default=0)
    return _every(interval, layers, RECURRENT) if interval else []


def _local_layers(text: Fields, layers: int) -> list[Kind]:
    return _picked(text, "local_layer_ids", layers, SLIDING, FULL) if text.has("local_layer_ids") else []


def _chunks(text: Fields, layers: int) -> list[Kind]:
    if not text.has("attention_chunk_size"):
        return []
    if text.read(list[int], "no_rope_layers", default=[]):
        return [CHUNKED if rotates else FULL for rotates in text.each(list[int], "no_rope_layers", layers)]
    return _every(4, layers, CHUNKED)


def _window_pattern(text: Fields, layers: int) -> list[Kind]:
    """Where windows are switched off, a pattern is left over from another model."""
    if not (text.has(key := "sliding_window_pattern") and text.flag("use_sliding_window", default=True)):
        return []
    if isinstance(letters := text.values[key], str) and letters.isalpha():
        return _spelt(text, key, islice(cycle(letters), layers), {"L": SLIDING, "G": FULL})
    return _every(text.size(key), layers, SLIDING)


def _window_switch(text: Fields, layers: int) -> list[Kind]:
    if not text.has("use_sliding_window"):
        return []
    first = text.read(int, "max_window_layers", default=0) if text.flag("use_sliding_window") else layers
    return [SLIDING if layer >= first else FULL for layer in range(layers)]


def _attention_among_recurrent(text: Fields, layers: int) -> list[Kind]:
    if text.has("state_size") and not text.has("num_attention_heads"):  # Mamba, and nothing else
        return [RECURRENT] * layers
    if key := text.key("attn_layer_indices", "full_attn_idxs"):
        return _picked(text, key, layers, FULL, RECURRENT)
    if not (period := text.size("attn_layer_period", default=0)):
        return []
    offset = text.count("attn_layer_offset")
    return [FULL if layer % period == offset else RECURRENT for layer in range(layers)]


_RULES: Sequence[Callable[[Fields, int], list[Kind]]] = (  # the first that gives any kinds decides
    *(_one_each(key, list[str], _WORDS) for key in _LISTS),
    _one_each("hybrid_override_pattern", str, {"*": FULL, "M": RECURRENT, "-": MLP, "E": MOE}),
    _delta_layers,
    _one_each("hybrid_layer_pattern", list[int], {0: FULL, 1: SLIDING}),
    _local_layers,
    _chunks,
    _window_pattern,
    _window_switch,
    _attention_among_recurrent,
    lambda text, layers: [SLIDING if sliding_window(text) else FULL] * layers,
)
