"""Divides the device's memory between weights, a step's working space and the arena."""

from msgspec.structs import replace

from plait.config.blueprint import Blueprint, Part
from plait.config.cost import Cost
from plait.config.engine import EngineConfig
from plait.config.memory import ITEM_BYTES, PAGE, MemoryPlan
from plait.config.routing import expert_shape
from plait.config.weights import count_weights
from plait.protocol.errors import ConfigError, size_text
from plait.protocol.limits import (
    EXPANDED_KEYS,
    GRAPHED_PROMPTS,
    KEPT_STATES,
    PROMPT_BUCKETS,
    SCORED_AT_ONCE,
    WIDENED_FROM,
    Drafts,
    Limits,
    MemoryUse,
)

_MOST_SLABS = 1 << 20  # a tiny model has no use for all of a large GPU
_ROWS = {True: 256, False: 64}  # by whether the device is a GPU, as are those below
_STEP_TOKENS = {True: 8192, False: 512}
_SHORT_STEP_TOKENS = {True: 1024, False: 128}
_ENCODER_STEP_TOKENS = 2048  # at least; no decode waits for the step, and a CPU's products gain up to here
_SHRINKING = (1, 4, 16)  # what rows and steps are divided by, until there is room for a cache
_DENSE = ("attention", "recurrent", "mlp")
_FIXED_BYTES = {True: 768 << 20, False: 128 << 20}  # graphs, kernels and libraries' workspaces
# Each token of a round takes logits and logs, so long rounds get fewer rows. An adaptive depth bounds its logits.
_ROUND_TOKENS, _ADAPTIVE_ROUND_TOKENS = 1024, 3072
_LAUNCH_FLOPS = 3e11  # what a GPU computes while its host launches one layer
_DEFAULT_SHARE = {True: 0.95, False: 0.25}  # of what is left; a CPU's memory is shared with everything else


def tables_leave_room(tables: int, room: int) -> bool:
    """Whether lookup tables leave half the `room` beside the weights. Without any, it is the weights that fail."""
    return not tables or not 0 < room < 2 * tables


def usable_bytes(config: EngineConfig, free: int, total: int) -> int:
    """vLLM's share is of the whole device, and covers working space too."""
    return min(free, int(config.gpu_memory_utilization * total)) if config.gpu_memory_utilization else free


def choose_limits(blueprint: Blueprint, *, gpu: bool, free: int, weights: int) -> Limits:
    """`free` is what is usable before loading `weights` bytes."""
    config, spec, memory = blueprint.config, blueprint.target.spec, blueprint.memory
    drafts = blueprint.speculation.drafts if blueprint.speculation else Drafts()
    usual_rows = min(_ROWS[gpu], (_ADAPTIVE_ROUND_TOKENS if drafts.adaptive else _ROUND_TOKENS) // drafts.nodes)
    kinds = _graphed_kinds(config)
    # A graph with its padding must take no longer than launching the step would.
    launch = _LAUNCH_FLOPS * len(spec.layers) * blueprint.target.ranks
    launched = launch / Cost(spec).token_flops if gpu and True in kinds else 0
    graphed = max(bucket for bucket in PROMPT_BUCKETS if bucket <= max(launched, GRAPHED_PROMPTS))
    for divisor in _SHRINKING:
        chunk = config.chunked_prefill_size or _STEP_TOKENS[gpu] // divisor
        if chunk < 0:
            chunk = min(spec.context_length, config.max_total_tokens or spec.context_length)
        if not spec.causal:  # a text is never cut into chunks
            chunk = max(chunk, spec.context_length, 0 if config.chunked_prefill_size else _ENCODER_STEP_TOKENS)
        rows = min(config.max_running_requests or usual_rows // divisor, chunk)
        limits = Limits(slabs=0, rows=rows, step_tokens=chunk, request_tokens=0, drafts=drafts)
        limits = replace(limits, graphed_tokens=min(chunk, graphed))
        working = (
            _working_bytes(blueprint, memory, limits) + gpu * _widened_bytes(blueprint, limits) + _FIXED_BYTES[gpu]
        )
        room = free - weights - working
        needs = f"{size_text(weights)} of {spec.dtype} weights and {size_text(working)} of working space"
        if memory.longest_request(room // memory.slab_bytes - 1, chunk, PAGE) >= min(PAGE, spec.context_length):
            break
    else:
        allowed = " within gpu_memory_utilization; raise that," if config.gpu_memory_utilization else ";"
        raise ConfigError(
            f"The model does not fit: {needs} leave no room for a cache in the {size_text(free)} that is free{allowed} "
            "use a smaller model, raise tp_size, free some memory, or lower chunked_prefill_size and context_length."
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
                f"max_total_tokens={config.max_total_tokens} needs {size_text(wanted * memory.slab_bytes)}, "
                f"but {size_text(max(room, 0))} is left beside {needs}; lower it or leave it out."
            )
        spare = min(memory.slabs_to_share(config.max_total_tokens, rows), int(slabs * _DEFAULT_SHARE[gpu]) - wanted)
        slabs = wanted
    elif config.gpu_memory_utilization is not None:
        slabs = min(slabs, _MOST_SLABS)
    elif config.mem_fraction_static is None:
        whole_context = memory.slabs_needed(spec.context_length, chunk)
        slabs = min(slabs, max(int(slabs * _DEFAULT_SHARE[gpu]), 0 if gpu else whole_context, 1), _MOST_SLABS)
    longest = memory.longest_request(slabs, chunk, spec.context_length)
    if longest < 1:
        raise ConfigError(
            f"mem_fraction_static={config.mem_fraction_static} of {size_text(free)} leaves no cache beside "
            f"{size_text(weights)} of weights; raise it or leave it out."
        )
    if any(part.spec.latent for part in blueprint.parts):
        limits = replace(limits, graphed_keys=EXPANDED_KEYS)
    if not config.chunked_prefill_size:
        limits = replace(limits, short_step_tokens=_SHORT_STEP_TOKENS[gpu])
    slabs += max(spare, 0)
    use = MemoryUse(free, weights, working, slabs * memory.slab_bytes if memory.groups else 0)
    return replace(limits, slabs=slabs, request_tokens=longest, graphed_kinds=kinds, memory=use)


def _graphed_kinds(config: EngineConfig) -> tuple[bool, ...]:
    disabled = {False: config.disable_decode_cuda_graph, True: config.disable_prefill_cuda_graph}
    return tuple(prompts for prompts, off in disabled.items() if not (off or config.disable_cuda_graph))


def _working_bytes(blueprint: Blueprint, memory: MemoryPlan, limits: Limits) -> int:
    spec = blueprint.target.spec
    graphed = limits.graphed_tokens * (limits.graphed_tokens > GRAPHED_PROMPTS)  # large graphs keep their own space
    numbers = max(_activations(part, limits.step_tokens + graphed) for part in blueprint.parts)
    kept = limits.rows * KEPT_STATES * spec.hidden_size if blueprint.parts[-1].spec.follows else 0
    activations = (numbers + kept) * ITEM_BYTES[spec.dtype]
    sampling = (limits.decode_tokens + SCORED_AT_ONCE) * spec.vocab_size * 16 * (spec.task == "generate")
    angles = sum(heads.key_dim for part in blueprint.parts for heads in set(part.spec.layer_heads) if heads)
    logs = memory.log_bytes(limits.rows + 1, limits.drafts.nodes) if limits.drafts.depth else 0
    return activations + sampling + logs + spec.context_length * 4 * (limits.rows + angles)


def _widened_bytes(blueprint: Blueprint, limits: Limits) -> int:
    """For the largest quantized matrix, with its gate, which a large step widens; and again for the graphs of such."""
    rounded = [(own, p.ranks) for p in blueprint.parts if p.spec.quantization for own in count_weights(p.spec)]
    largest = max((w.outputs * w.inputs // min(ranks, w.ways) for w, ranks in rounded if w.role in _DENSE), default=0)
    copies = sum(tokens >= WIDENED_FROM for tokens in (limits.step_tokens, limits.graphed_tokens))
    return copies * 2 * largest * ITEM_BYTES[blueprint.target.spec.dtype]


def _activations(part: Part, tokens: int) -> int:
    """The numbers that a step's largest block holds, beside the hidden states."""
    spec, ranks = part.spec, part.ranks
    widest = max(own.outputs // min(ranks, own.ways) for own in count_weights(spec) if own.role in _DENSE)
    blocks = [tokens * 3 * widest]
    if routing := expert_shape(spec.fields):
        blocks.append(tokens * (routing.slots * (routing.width // ranks + spec.hidden_size) + 4 * routing.choices))
    if latent := spec.latent:  # its expanded keys take room in the graphs' memory too
        made, each = latent.plain_dim + latent.value_dim, latent.plain_dim + 2 * latent.rotary_dim + latent.value_dim
        blocks.append(spec.heads // ranks * (tokens * (2 * latent.rank + each) + 2 * EXPANDED_KEYS * made))
    return max(blocks) + tokens * 6 * spec.hidden_size
