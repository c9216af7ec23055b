"""What a model needs of memory, and what a GPU makes of that, by the sums that the engine itself does."""

from dataclasses import dataclass

from plait.config.blueprint import Blueprint, Part
from plait.config.cost import Cost
from plait.config.engine import EngineConfig
from plait.config.gpus import Gpu
from plait.config.sizing import choose_limits, tables_leave_room, usable_bytes
from plait.config.source import ModelSource
from plait.config.spec import ModelSpec
from plait.config.support import check_split
from plait.config.weights import count_weights, stored_bytes
from plait.protocol.errors import ConfigError

_DRIVER_BYTES = 600 << 20  # that a process takes of a GPU before its first tensor


@dataclass(frozen=True)
class Fit:
    gpu: Gpu
    fits: bool  # the weights, and one sequence of the plan's length
    cache_bytes: int
    host_bytes: int  # of lookup tables that stay off the GPU
    longest: int  # the longest sequence that fits
    sequences: int | None  # None if they have no state


@dataclass(frozen=True)
class Plan:
    """Bytes are those of one rank."""

    tp_size: int
    context_length: int
    parameters: int
    active_parameters: int  # with only the experts that one token takes, and no lookup table
    weight_bytes: int
    sequence_bytes: int  # the state of one sequence of that length
    state_is_whole: bool  # False if that, and so the fit and the traffic, leave out a compressed history
    fit: Fit | None
    # What decoding one token moves: at the start of a sequence, at its end, and there when the cache is full.
    first_token_bytes: int | None
    last_token_bytes: int | None
    batched_token_bytes: int | None


def make_plan(spec: ModelSpec, config: EngineConfig, ranks: int, gpu: Gpu | None) -> Plan:
    check_split(ranks, spec)
    weights, length = count_weights(spec), spec.context_length
    size = round(sum(stored_bytes(spec, own, ranks) for own in weights))
    tables = round(sum(stored_bytes(spec, own, ranks) for own in weights if own.role == "table"))
    blueprint = Blueprint(config, (Part(ModelSource(config.model_path, spec.folder, False), spec, ranks=ranks),))
    sequence = 0 if spec.assists else blueprint.memory.sequence_bytes(length)
    fit = _fit(blueprint, gpu, size - tables, tables, sequence) if gpu else None
    cost = Cost(spec, ranks)

    def token_bytes(position: int, batch: int | None) -> int | None:
        if spec.task != "generate" or not batch:
            return None
        return round(cost.weight_bytes(batch) / batch + cost.state_bytes(position, position + 1))

    return Plan(
        tp_size=ranks,
        context_length=length,
        parameters=sum(own.numbers for own in weights),
        active_parameters=round(sum(own.numbers * own.chance for own in weights if own.role != "table")),
        weight_bytes=size,
        sequence_bytes=sequence,
        state_is_whole=not spec.fields.says("compress_ratios"),
        fit=fit,
        first_token_bytes=token_bytes(0, 1),
        last_token_bytes=token_bytes(length - 1, 1),
        batched_token_bytes=token_bytes(length - 1, fit.sequences if fit else None),
    )


def _fit(blueprint: Blueprint, gpu: Gpu, weights: int, tables: int, sequence: int) -> Fit:
    free = usable_bytes(blueprint.config, gpu.bytes - _DRIVER_BYTES, gpu.bytes)
    length = blueprint.target.spec.context_length
    host = 0 if tables_leave_room(tables, free - weights) else tables
    try:
        limits = choose_limits(blueprint, gpu=True, free=free, weights=weights + tables - host)
    except ConfigError:
        return Fit(gpu, False, 0, host, 0, 0)
    fits, cache = limits.request_tokens == length, limits.slabs * blueprint.memory.slab_bytes
    if not sequence:
        return Fit(gpu, fits, 0, host, limits.request_tokens, None)
    return Fit(gpu, fits, cache, host, limits.request_tokens, cache // sequence if fits else 0)
