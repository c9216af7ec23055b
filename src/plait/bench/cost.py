"""The least work and memory traffic that a model's tokens need."""

import math
import re
from collections import Counter

from plait.config.memory import ITEM_BYTES, buffer_bytes
from plait.config.spec import ModelSpec
from plait.config.states import Recurrent, SharedFrom, Windowed, stored_state
from plait.runner.load import survey_model


class Cost:
    """A layer that shares another's cache counts once for a prompt, and for every decode. Routers choose evenly."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._item = spec, ITEM_BYTES[spec.dtype]
        self._shared = {layer for layer, states in enumerate(spec.layers) if isinstance(states[0], SharedFrom)}
        self._blocks = [(layer, stored_state(spec.layers, layer)) for layer, own in enumerate(spec.layers) for _ in own]
        self._always, self._at_the_end = 0.0, float(spec.vocab_size * spec.hidden_size)  # weights that a token meets
        self._by_chance = Counter({1.0: spec.vocab_size * spec.hidden_size})
        for weight in survey_model(spec)[0].weights.values():
            if len(weight.shape) == 2 and not (weight.vocabulary or weight.lookup):
                layer, size = re.search(r"\.layers\.(\d+)\.", weight.name), math.prod(weight.shape)
                self._by_chance[weight.chance] += size
                if layer and int(layer[1]) in self._shared:
                    self._at_the_end += size * weight.chance
                else:
                    self._always += size * weight.chance
        self.decode_flops = 2 * (self._always + self._at_the_end)

    def weight_bytes(self, tokens: int) -> float:
        """That a step of so many tokens is expected to read."""
        return self._item * sum(size * (1 - (1 - chance) ** tokens) for chance, size in self._by_chance.items())

    def prompt_flops(self, cached: int, length: int) -> float:
        flops, latent = 2 * self._always * (length - cached) + 2 * self._at_the_end, self._spec.latent
        for layer, state in self._blocks:
            if isinstance(state, Recurrent):  # its largest buffer is a matrix that is read twice and updated
                flops += 6 * max(math.prod(buffer.shape) for buffer in state.buffers) * (length - cached)
            else:
                keys = self._keys_seen(layer, length - 1 if layer in self._shared else cached, length)
                both = latent.plain_dim + latent.rotary_dim + latent.value_dim if latent else 2 * state.head_dim
                flops += 2 * self._spec.heads * both * keys
        return flops

    def state_bytes(self, start: int, end: int) -> int:
        """Moved while decoding from one length to another."""
        total = 0
        for layer, state in self._blocks:
            if isinstance(state, Recurrent):
                total += 2 * sum(buffer_bytes(buffer, self._spec.dtype) for buffer in state.buffers) * (end - start)
            else:
                total += state.planes * state.heads * state.head_dim * self._item * self._keys_seen(layer, start, end)
        return total

    def _keys_seen(self, layer: int, start: int, end: int) -> int:
        """By the queries from `start` to `end` together."""
        state = stored_state(self._spec.layers, layer)
        window = state.window if isinstance(state, Windowed) else end

        def by_first(tokens: int) -> int:
            growing = min(tokens, window)
            return growing * (growing + 1) // 2 + (tokens - growing) * window

        return by_first(end) - by_first(start)
