"""Which layers see every token and which see a window."""

from plait.config.fields import Fields
from plait.config.states import Paged, State, Windowed
from plait.protocol.errors import ConfigError, shown

_SLIDES = {"full_attention": False, "attention": False, "attn": False, "sliding_attention": True, "swa": True}


def layer_states(text: Fields, layers: int, full: Paged, length: int) -> tuple[tuple[State, ...], ...]:
    sliding = _sliding_layers(text, layers)
    window = text.size("sliding_window_size", "sliding_window", "window_size", default=length) if any(sliding) else 0
    windowed = Windowed(full.heads, full.head_dim, window)
    return tuple((windowed if slides and window < length else full,) for slides in sliding)


def _sliding_layers(text: Fields, layers: int) -> list[bool]:
    if text.has("layer_types"):
        kinds = text.read(list[str], "layer_types")[:layers]
        if len(kinds) < layers or not _SLIDES.keys() >= set(kinds):
            raise ConfigError(
                f"'layer_types' in {text.origin} is {shown(kinds)}; "
                f"it must give full_attention or sliding_attention for each of {layers} layers."
            )
        return [_SLIDES[kind] for kind in kinds]
    if text.has("use_sliding_window"):
        first = text.read(int, "max_window_layers", default=0) if text.flag("use_sliding_window") else layers
        return [layer >= first for layer in range(layers)]
    return [True] * layers
