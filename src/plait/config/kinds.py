"""Which layers see every token, which see a window and which are recurrent, and the state that each declares."""

from typing import Any, Literal

from plait.config.families import Family
from plait.config.fields import Fields
from plait.config.latent import latent_shape
from plait.config.states import Paged, SharedFrom, State, Windowed
from plait.protocol.errors import ConfigError, shown

Kind = Literal["full_attention", "sliding_attention", "recurrent"]
FULL: Kind = "full_attention"
SLIDING: Kind = "sliding_attention"
RECURRENT: Kind = "recurrent"

_KINDS: dict[str, Kind] = {FULL: FULL, "attention": FULL, "attn": FULL, SLIDING: SLIDING, "swa": SLIDING}
_KINDS |= {"linear_attention": RECURRENT, "jet": RECURRENT}
_HEAD_KEYS = ("num_key_value_heads", "head_dim")


def layer_kinds(text: Fields, family: Family) -> tuple[Kind, ...]:
    keys = ("num_hidden_layers",) * (family.blocks == 1) + ("num_layers", "n_layer", "n_layers")  # it may count blocks
    layers = text.size(*keys, most=4096)
    if text.has("layer_types") or (family.recurrent and "full_attention_interval" not in family.defaults):
        known = {word: kind for word, kind in _KINDS.items() if kind != RECURRENT or family.recurrent}
        words = text.read(list[str], "layer_types")[:layers]
        if len(words) < layers or not known.keys() >= set(words):
            choices = " or ".join([FULL, SLIDING, *(word for word in known if known[word] == RECURRENT)])
            raise ConfigError(
                f"'layer_types' in {text.origin} is {shown(words)}; it must give {choices} for each of {layers} layers."
            )
        return tuple(known[word] for word in words)
    if family.recurrent:
        return _every(text.size("full_attention_interval"), layers, RECURRENT)
    if "sliding_window_pattern" in family.defaults:
        return _every(text.size("sliding_window_pattern"), layers, SLIDING)
    if text.has("use_sliding_window"):
        first = text.read(int, "max_window_layers", default=0) if text.flag("use_sliding_window") else layers
        return tuple(SLIDING if layer >= first else FULL for layer in range(layers))
    return (SLIDING if sliding_window(text) else FULL,) * layers


def layer_states(
    text: Fields, family: Family, kinds: tuple[Kind, ...], heads: int, length: int
) -> tuple[tuple[State, ...], ...]:
    """A window that is as long as the context is declared as no window.

    An assistant's layers declare what they expect to read, until they are fitted to a target.
    """
    if family.latent:
        if SLIDING in kinds:
            raise ConfigError(f"{text.origin} gives latent attention a sliding window; use another model.")
        return ((latent_shape(text).state,) * family.blocks,) * len(kinds)
    storing = len(kinds) - (0 if family.assists else text.size("num_kv_shared_layers", default=0, least=0))
    owners: dict[Kind, int] = {}
    states: list[State] = []
    for layer, (kind, shape) in enumerate(zip(kinds, _head_shapes(text, kinds, heads), strict=True)):
        if kind == RECURRENT:
            assert family.recurrent
            states.append(family.recurrent(text).state)
        elif layer < storing:
            owners[kind], window = layer, (sliding_window(text) if kind == SLIDING else 0)
            states.append(Windowed(*shape, window) if 0 < window < length else Paged(*shape))
        elif kind in owners:
            states.append(SharedFrom(owners[kind]))
        else:
            raise ConfigError(
                f"'num_kv_shared_layers' in {text.origin} leaves no earlier {kind} layer for layer {layer} to share "
                "its cache with; restore the published file."
            )
    return tuple((state,) for state in states)


def _every(interval: int, layers: int, others: Kind) -> tuple[Kind, ...]:
    return tuple(others if (layer + 1) % interval else FULL for layer in range(layers))


def sliding_window(text: Fields) -> int:
    """0 if there is none."""
    if text.has("efficient_attention_config"):
        return text.section("efficient_attention_config").section("swa").size("window_size")
    return text.size("sliding_window_size", "sliding_window", "window_size", default=0)


def _head_shapes(text: Fields, kinds: tuple[Kind, ...], heads: int) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size."""
    width = text.size("hidden_size", "n_embd", "d_model")
    if width % heads and not text.has("head_dim"):
        raise ConfigError(f"{text.origin} has {heads} heads, which do not divide its width of {width}; add 'head_dim'.")
    usual = text.size("num_key_value_heads", default=heads), text.size("head_dim", default=width // heads, most=4096)
    if text.has("per_layer_config"):
        changes = text.read(dict[str, dict[str, Any]], "per_layer_config")
        if other := [key for change in changes.values() for key in change if key not in _HEAD_KEYS]:
            raise ConfigError(
                f"'per_layer_config' in {text.origin} sets {shown(other[0])}, but only {' and '.join(_HEAD_KEYS)} "
                "may differ between layers; use another model."
            )
        if unknown := [index for index in changes if not (index.isascii() and index.isdigit())]:
            raise ConfigError(
                f"'per_layer_config' in {text.origin} has the key {shown(unknown[0])}; use layer numbers."
            )
        by_layer = {index.lstrip("0") or "0": Fields(change, text.origin) for index, change in changes.items()}
        own = [by_layer.get(str(layer), Fields({}, text.origin)) for layer in range(len(kinds))]
        shapes = [
            (f.size(_HEAD_KEYS[0], default=usual[0]), f.size("head_dim", default=usual[1], most=4096)) for f in own
        ]
    else:
        fewer = text.size("num_global_key_value_heads", default=usual[0]) if text.flag("attention_k_eq_v") else usual[0]
        full = fewer, text.size("global_head_dim", default=usual[1], most=4096)
        shapes = [full if kind == FULL else usual for kind in kinds]
    for kv_heads, _ in shapes:
        if heads % kv_heads:
            raise ConfigError(f"{text.origin} has {heads} query heads, which its {kv_heads} KV heads must divide.")
    return shapes
