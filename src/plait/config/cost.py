"""The least work and memory traffic that a model's tokens need."""

import math
from collections import defaultdict

from plait.config.memory import buffer_bytes, token_bytes
from plait.config.spec import ModelSpec
from plait.config.states import Recurrent, Stored, Windowed, stored_state
from plait.config.weights import count_weights, stored_bytes


class Cost:
    """A layer that shares another's cache counts once for a prompt, and for every decode. Routers choose evenly.

    Bytes are those of one of the `ranks`.
    """

    def __init__(self, spec: ModelSpec, ranks: int = 1) -> None:
        self._spec, layers = spec, spec.split(ranks).layers
        self._shared = {layer for layer, owner in enumerate(spec.owners) if owner != layer}
        self._blocks = [
            (layer, state if isinstance(state, Stored) else stored_state(layers, layer))
            for layer, states in enumerate(layers)
            for state in states
        ]
        self._always = self._at_the_end = 0.0  # weights that a token meets
        self._by_chance: dict[float, float] = defaultdict(float)
        for weights in count_weights(spec):
            if weights.role not in ("embedding", "table", "vector"):
                self._by_chance[weights.chance] += stored_bytes(spec, weights, ranks)
                if weights.role == "head" or weights.layer in self._shared:
                    self._at_the_end += weights.numbers * weights.chance
                else:
                    self._always += weights.numbers * weights.chance
        self.token_flops = 2 * self._always  # of a prompt's token, without attention
        self.decode_flops = 2 * (self._always + self._at_the_end)

    def weight_bytes(self, tokens: int) -> float:
        """That a step of so many tokens is expected to read."""
        return sum(size * (1 - (1 - chance) ** tokens) for chance, size in self._by_chance.items())

    def prompt_flops(self, cached: int, length: int) -> float:
        flops = self.token_flops * (length - cached) + 2 * self._at_the_end
        for layer, state in self._blocks:
            if isinstance(state, Recurrent):  # its largest buffer is a matrix that is read twice and updated
                flops += 6 * max(math.prod(buffer.shape) for buffer in state.buffers) * (length - cached)
            elif heads := self._spec.layer_heads[layer]:
                keys = _keys_seen(state, length - 1 if layer in self._shared else cached, length)
                flops += 2 * heads.query * (heads.key_dim + heads.value_dim) * keys
        return flops

    def state_bytes(self, start: int, end: int) -> int:
        """Moved while decoding from one length to another."""
        total = 0
        for _, state in self._blocks:
            if isinstance(state, Recurrent):
                total += 2 * sum(buffer_bytes(buffer, self._spec.dtype) for buffer in state.buffers) * (end - start)
            else:
                total += token_bytes(state, self._spec.dtype) * _keys_seen(state, start, end)
        return total


def _keys_seen(state: Stored, start: int, end: int) -> int:
    """By the queries from `start` to `end` together."""
    window = state.window if isinstance(state, Windowed) else end

    def by_first(tokens: int) -> int:
        growing = min(tokens, window)
        return growing * (growing + 1) // 2 + (tokens - growing) * window

    return by_first(end) - by_first(start)
