"""The least work and memory traffic that a model's tokens need."""

import math
import re

from plait.config.memory import ITEM_BYTES, buffer_bytes
from plait.config.spec import ModelSpec
from plait.config.states import Recurrent, SharedFrom, Windowed, stored_state
from plait.runner.load import survey_model


class Cost:
    """A layer that shares another's cache counts once for a prompt, and for every decode."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._item = spec, ITEM_BYTES[spec.dtype]
        self._shared = {layer for layer, [state] in enumerate(spec.layers) if isinstance(state, SharedFrom)}
        self._states = [stored_state(spec.layers, layer) for layer in range(len(spec.layers))]
        self._always, self._at_the_end = 0, spec.vocab_size * spec.hidden_size  # weights that a token is multiplied by
        for weight in survey_model(spec)[0].weights.values():
            if len(weight.shape) == 2 and not weight.vocabulary:
                layer = re.search(r"\.layers\.(\d+)\.", weight.name)
                if layer and int(layer[1]) in self._shared:
                    self._at_the_end += math.prod(weight.shape)
                else:
                    self._always += math.prod(weight.shape)
        self.decode_flops = 2 * (self._always + self._at_the_end)
        self.weight_bytes = self._item * (self._always + self._at_the_end)

    def prompt_flops(self, cached: int, length: int) -> int:
        flops = 2 * self._always * (length - cached) + 2 * self._at_the_end
        for layer, state in enumerate(self._states):
            if isinstance(state, Recurrent):  # its largest buffer is a matrix that is read twice and updated
                flops += 6 * max(math.prod(buffer.shape) for buffer in state.buffers) * (length - cached)
            else:
                keys = self._keys_seen(layer, length - 1 if layer in self._shared else cached, length)
                flops += 4 * self._spec.heads * state.head_dim * keys
        return flops

    def state_bytes(self, start: int, end: int) -> int:
        """Moved while decoding from one length to another."""
        total = 0
        for layer, state in enumerate(self._states):
            if isinstance(state, Recurrent):
                total += 2 * sum(buffer_bytes(buffer, self._spec.dtype) for buffer in state.buffers) * (end - start)
            else:
                total += state.planes * state.heads * state.head_dim * self._item * self._keys_seen(layer, start, end)
        return total

    def _keys_seen(self, layer: int, start: int, end: int) -> int:
        """By the queries from `start` to `end` together."""
        state = self._states[layer]
        window = state.window if isinstance(state, Windowed) else end

        def by_first(tokens: int) -> int:
            growing = min(tokens, window)
            return growing * (growing + 1) // 2 + (tokens - growing) * window

        return by_first(end) - by_first(start)
