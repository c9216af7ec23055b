"""Divides the device's memory between weights, a step's working space and the arena."""

from typing import Literal

import torch
from msgspec.structs import replace

from plait.config.blueprint import Blueprint
from plait.config.memory import ITEM_BYTES, PAGE, MemoryPlan
from plait.config.spec import ModelSpec
from plait.protocol.errors import ConfigError
from plait.protocol.limits import EXPANDED_KEYS, Drafts, Limits
from plait.runner.device import free_bytes
from plait.runner.runner import SCORED_AT_ONCE
from plait.speculative.built_in import KEPT_STATES

_MOST_SLABS = 1 << 20  # a tiny model has no use for all of a large GPU
_ROWS = {True: 256, False: 64}  # by whether the device is a GPU, as are those below
_STEP_TOKENS = {True: 8192, False: 512}
_SHRINKING = (1, 4, 16)  # what those two are divided by, until there is room for a cache
_FIXED_BYTES = {True: 768 << 20, False: 128 << 20}  # graphs, kernels and libraries' workspaces
# Each token of a round takes logits and logs, so long rounds get fewer rows. An adaptive depth bounds its logits.
_ROUND_TOKENS, _ADAPTIVE_ROUND_TOKENS = 1024, 3072
_HOST_SPARE = 4 << 30  # beside pinned tables, for reading weights and compiling kernels
_DEFAULT_SHARE = {True: 0.95, False: 0.25}  # of what is left; a CPU's memory is shared with everything else


def table_home(
    blueprint: Blueprint, device: torch.device, tables: int, room: int
) -> Literal["device", "pinned", "mapped"]:
    """Where `tables` bytes of lookup tables go. A GPU takes them if they leave half the `room` beside the weights."""
    if device.type == "cpu":
        return "device" if blueprint.config.load_format == "dummy" else "mapped"
    if not tables or not 0 < room < 2 * tables:  # without any room, it is the weights that will be refused
        return "device"
    if tables + _HOST_SPARE > (free := free_bytes(torch.device("cpu"))):
        if tables < room:
            return "device"
        raise ConfigError(
            f"The model's {_size(tables)} of lookup tables fit neither beside its weights nor, with "
            f"{_size(_HOST_SPARE)} to spare, in the {_size(free)} of host memory that is free; free some."
        )
    return "pinned"


def choose_limits(blueprint: Blueprint, *, gpu: bool, free: int, weights: int, widest: int) -> Limits:
    """`free` is measured before loading `weights` bytes. `widest` is the most outputs of any layer's product."""
    config, spec, memory = blueprint.config, blueprint.target.spec, blueprint.memory
    drafts = blueprint.speculation.drafts if blueprint.speculation else Drafts()
    usual_rows = min(_ROWS[gpu], (_ADAPTIVE_ROUND_TOKENS if drafts.adaptive else _ROUND_TOKENS) // drafts.nodes)
    for divisor in _SHRINKING:
        chunk = config.chunked_prefill_size or _STEP_TOKENS[gpu] // divisor
        if chunk < 0:
            chunk = min(spec.context_length, config.max_total_tokens or spec.context_length)
        rows = min(config.max_running_requests or usual_rows // divisor, chunk)
        limits = Limits(slabs=0, rows=rows, step_tokens=chunk, request_tokens=0, drafts=drafts)
        working = _working_bytes(blueprint, memory, limits, widest) + _FIXED_BYTES[gpu]
        room = free - weights - working
        needs = f"{_size(weights)} of {spec.dtype} weights and {_size(working)} of working space"
        if memory.longest_request(room // memory.slab_bytes - 1, chunk, PAGE) >= min(PAGE, spec.context_length):
            break
    else:
        raise ConfigError(
            f"The model does not fit: {needs} leave no room for a cache in the {_size(free)} that is free; "
            "use a smaller model, free some memory, or lower chunked_prefill_size and context_length."
        )
    if chunk <= drafts.count(min(drafts.depth, 1)):
        raise ConfigError(
            f"A step of {chunk} tokens has no room for a round of {1 + drafts.count(1)}; raise chunked_prefill_size."
        )
    if config.mem_fraction_static is not None:
        room = min(room, int(config.mem_fraction_static * free) - weights)
    slabs, spare = room // memory.slab_bytes - 1, 0

    if config.max_total_tokens is not None:
        wanted = memory.slabs_to_hold(config.max_total_tokens, chunk)
        if wanted > slabs:
            raise ConfigError(
                f"max_total_tokens={config.max_total_tokens} needs {_size(wanted * memory.slab_bytes)}, "
                f"but {_size(max(room, 0))} is left beside {needs}; lower it or leave it out."
            )
        spare = min(memory.slabs_to_share(config.max_total_tokens, rows), int(slabs * _DEFAULT_SHARE[gpu]) - wanted)
        slabs = wanted
    elif config.mem_fraction_static is None:
        whole_context = memory.slabs_needed(spec.context_length, chunk)
        slabs = min(slabs, max(int(slabs * _DEFAULT_SHARE[gpu]), 0 if gpu else whole_context, 1), _MOST_SLABS)
    longest = memory.longest_request(slabs, chunk, spec.context_length)
    if longest < 1:
        raise ConfigError(
            f"mem_fraction_static={config.mem_fraction_static} of {_size(free)} leaves no cache beside "
            f"{_size(weights)} of weights; raise it or leave it out."
        )
    if any(part.spec.latent for part in blueprint.parts):
        limits = replace(limits, graphed_keys=EXPANDED_KEYS)
    return replace(limits, slabs=slabs + max(spare, 0), request_tokens=longest)


def _working_bytes(blueprint: Blueprint, memory: MemoryPlan, limits: Limits, widest: int) -> int:
    spec = blueprint.target.spec
    numbers = max(_activations(part.spec, limits.step_tokens, widest) for part in blueprint.parts)
    kept = limits.rows * KEPT_STATES * spec.hidden_size if blueprint.parts[-1].spec.follows else 0
    activations = (numbers + kept) * ITEM_BYTES[spec.dtype]
    sampling = (limits.decode_tokens + SCORED_AT_ONCE) * spec.vocab_size * 16
    angles = sum(2 * len(rope.frequencies) for part in blueprint.parts for rope in set(part.spec.ropes) if rope)
    logs = memory.log_bytes(limits.rows + 1, limits.drafts.nodes) if limits.drafts.depth else 0
    return activations + sampling + logs + spec.context_length * 4 * (limits.rows + angles)


def _activations(spec: ModelSpec, tokens: int, widest: int) -> int:
    """The numbers that a step's largest block holds, beside the hidden states."""
    blocks = [tokens * 3 * widest]
    if routing := spec.routing:
        blocks.append(tokens * (routing.slots * (routing.width + spec.hidden_size) + 4 * routing.choices))
    if latent := spec.latent:  # its expanded keys take room in the graphs' memory too
        made, each = latent.plain_dim + latent.value_dim, latent.plain_dim + 2 * latent.rotary_dim + latent.value_dim
        blocks.append(spec.heads * (tokens * (2 * latent.rank + each) + 2 * EXPANDED_KEYS * made))
    return max(blocks) + tokens * 6 * spec.hidden_size


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
