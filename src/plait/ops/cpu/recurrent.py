"""The short convolution and the gated delta rule."""

from math import ceil

from torch import Tensor

from plait.ops.cpu import structs
from plait.ops.cpu.kernels import Kernels
from plait.ops.cpu.structs import Fields
from plait.ops.cpu.tape import new
from plait.ops.types import Batch, Delta, Paths, States


def convolve(kernels: Kernels, x: Tensor, taps: Tensor, batch: Batch, tails: States) -> Tensor:
    out, sequences, channels = new(x.dtype, *x.shape), _most_sequences(batch), x.shape[1]
    own = structs.row(taps), structs.stride(taps, 0) * (len(taps) > 1), taps.shape[1], structs.stride(taps, 1)
    tasks, step = sequences * ceil(channels / kernels.constant("channels")), (structs.batch(batch), sequences)
    kernels("convolve", tasks, step, structs.rows(x), channels, own, _states(tails), structs.rows(out))
    return out


def delta(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, batch: Batch, states: States, rule: Delta
) -> Tensor:
    sequences, (_, heads, value_dim, key_dim) = _most_sequences(batch), states.buffer.shape
    sizes, inputs = (heads, value_dim, key_dim, q.shape[1] // key_dim), tuple(map(structs.rows, (q, k, v, a, b)))
    step = structs.batch(batch), sequences
    kernels("delta", sequences * heads, step, _states(states), sizes, inputs, rule.log_rate, rule.bias)
    return v


def fold(kernels: Kernels, states: States, tails: States, paths: Paths) -> None:
    _, layers, heads, *sizes = states.buffer.shape
    rule, tail = (_states(states, True), heads, *sizes), (_states(tails, True), *tails.buffer.shape[2:])
    kernels("fold", len(paths.cells) * layers * (heads + 1), structs.grid(paths.cells), layers, rule, tail)


def _most_sequences(batch: Batch) -> int:
    return min(batch.shape.tokens, len(batch.layout.rows))


def _states(states: States, stacked: bool = False) -> Fields:
    buffer, log = states.buffer, states.log
    pages = structs.row(buffer), structs.stride(buffer, 0), structs.stride(buffer, 1) * stacked
    if log is None:
        return pages, structs.grid(states.table), (0,) * 5
    strides = (structs.stride(log, axis) for axis in (0, 1, 1 + stacked, 2 + stacked))
    return pages, structs.grid(states.table), log, *strides
