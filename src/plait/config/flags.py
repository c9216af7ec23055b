"""What becomes of each name that SGLang's and vLLM's users bring, where it is not simply an option of plait's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from plait.protocol.errors import ConfigError, checked, shown, unknown_name

Values = int | str  # how many follow the flag on a command line, in argparse's notation


@dataclass(frozen=True)
class Same:
    option: str
    opposite: bool = False


@dataclass(frozen=True)
class Choice:
    option: str
    words: Mapping[str, Any]  # the option's value for each


@dataclass(frozen=True)
class AlwaysOn:
    """Asking for it to be off is ignored."""


@dataclass(frozen=True)
class Ignored:
    """It tunes speed, and not meaning."""

    values: Values = "?"


@dataclass(frozen=True)
class Refused:
    reason: str
    harmless: tuple[str, ...] = ()  # values that ask for what plait does anyway
    values: Values = "?"


Treatment = Same | Choice | AlwaysOn | Ignored | Refused


def _each(names: str, treatment: Treatment) -> dict[str, Treatment]:
    return dict.fromkeys(names.split(), treatment)


_ONE_MACHINE = "an engine runs on one machine, whose GPUs tp_size divides each layer between"
_NO_ADAPTERS = "plait has no adapters, so merge yours into the model's weights"

TREATMENTS: Mapping[str, Treatment] = {
    "model": Same("model_path"),
    "tokenizer": Same("tokenizer_path"),
    "max_model_len": Same("context_length"),
    "hf_overrides": Same("json_model_override_args"),
    "max_num_seqs": Same("max_running_requests"),
    "max_num_batched_tokens": Same("chunked_prefill_size"),
    "enable_prefix_caching": Same("disable_radix_cache", opposite=True),
    "no_enable_prefix_caching": Same("disable_radix_cache"),
    "enforce_eager": Same("disable_cuda_graph"),
    "disable_piecewise_cuda_graph": Same("disable_prefill_cuda_graph"),
    "speculative_draft_model": Same("speculative_draft_model_path"),
    "override_generation_config": Same("preferred_sampling_params"),
    "seed": Same("random_seed"),
    "tensor_parallel_size": Same("tp_size"),
    "data_parallel_size": Same("dp_size"),
    "expert_parallel_size": Same("ep_size"),
    "pipeline_parallel_size": Same("pp_size"),
    "enable_log_requests": Same("log_requests"),
    "disable_log_requests": Same("log_requests", opposite=True),
    "shutdown_timeout": Same("drain_timeout"),
    "runner": Choice("is_embedding", {"auto": False, "generate": False, "pooling": True}),
    "task": Choice("is_embedding", {"auto": False, "generate": False, "embed": True, "embedding": True}),
    "convert": Choice("is_embedding", {"embed": True}),
    "scheduling_policy": Choice("schedule_low_priority_values_first", {"fcfs": False, "priority": True}),
    **_each(
        """enable_metrics enable_cache_report enable_mixed_chunk sleep_on_idle enable_auto_tool_choice
        enable_chunked_prefill enable_prompt_tokens_details async_scheduling enable_priority_scheduling
        disable_log_stats disable_uvicorn_access_log""",
        AlwaysOn(),
    ),
    **_each(
        """*_backend attention_backend sampling_backend grammar_backend moe_runner_backend linear_attn_backend
        page_size block_size schedule_policy schedule_conservativeness max_prefill_tokens torch_compile_max_bs
        compilation_config optimization_level max_seq_len_to_capture max_cudagraph_capture_size cuda_graph_max_bs
        swa_full_tokens_ratio mamba_* max_mamba_cache_size hicache_* ep_size tokenizer_worker_num swap_space
        limit_mm_* uvicorn_log_level attention_config kernel_config model_loader_extra_config scheduler_recv_interval
        dist_init_addr mm_* allowed_local_media_path""",
        Ignored(),
    ),
    **_each("cuda_graph_* cudagraph_capture_sizes", Ignored(values="*")),
    **_each(
        """enable_torch_compile disable_overlap_schedule disable_custom_all_reduce disable_hybrid_swa_memory
        disable_hybrid_kv_cache_manager enable_unified_memory enable_linear_replayssm* enable_hierarchical_cache
        enable_expert_parallel skip_server_warmup disable_cuda_graph_padding disable_cascade_attn enable_symm_mem
        enable_flashinfer_autotune enable_flashinfer_allreduce_fusion enable_dp_attention enable_dp_lm_head
        skip_mm_profiling""",
        Ignored(values=0),
    ),
    **_each("pp_size nnodes", Refused(_ONE_MACHINE, ("1",))),
    "node_rank": Refused(_ONE_MACHINE, ("0",)),
    "enable_lora": Refused(_NO_ADAPTERS, values=0),
    **_each("lora_paths lora_modules", Refused(_NO_ADAPTERS, values="+")),
    "tokenizer_mode": Refused("plait uses the checkpoint's Hugging Face tokenizer", ("auto", "hf")),
    "disaggregation_mode": Refused("one engine does both prefill and decode", ("null",)),
    "kv_transfer_config": Refused("one engine does both prefill and decode"),
    "config_format": Refused("plait reads the checkpoint's config.json", ("auto", "hf")),
    "chat_template_content_format": Refused("templates get each message's content as one text", ("auto", "string")),
    "enable_multimodal": Refused("plait serves text only", values=0),
    **_each("tool_parser_plugin reasoning_parser_plugin logits_processors", Refused("plait loads no plugins")),
    "cpu_offload_gb": Refused("all weights stay on the device", ("0", "0.0")),
    "enable_deterministic_inference": Refused(
        "rounding depends on the batch, so a seed repeats its tokens only up to near ties", values=0
    ),
}
NAMES = [name for name in TREATMENTS if "*" not in name]
_PATTERNS = [name for name in TREATMENTS if "*" in name]

_LENGTHS = ("context_length", "chunked_prefill_size", "max_total_tokens")
_UNITS = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}  # as vLLM reads them


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def treatment_of(name: str) -> Treatment | None:
    matching = (TREATMENTS[pattern] for pattern in _PATTERNS if fnmatchcase(name, pattern))
    return TREATMENTS.get(name) or next(matching, None)


def option_of(name: str) -> str:
    """The same for all names that set one thing."""
    treatment = treatment_of(name)
    return treatment.option if isinstance(treatment, Same | Choice) else name


def translated(name: str, value: Any, label: str) -> tuple[bool, Any]:
    """Whether it is ignored, and the value for `option_of(name)` or None. `label` is its name in messages."""
    match treatment_of(option_of(name)) or treatment_of(name):  # another name for a refused flag is refused too
        case Ignored():
            return True, None
        case AlwaysOn():
            return not checked(label, value, bool, ConfigError), None
        case Refused(reason, harmless):
            if str(value).lower() not in (*harmless, "false", "[]"):
                asked = label if value is True else f"{label} {shown(value)}"
                way_out = f"give {harmless[0]}, or leave it out" if harmless else "leave it out"
                raise ConfigError(f"{asked} is not supported: {reason}; {way_out}.")
            return False, None
        case Choice(_, words):
            if checked(label, value, str, ConfigError) not in words:
                raise ConfigError(unknown_name(label, value, words))
            return False, words[value]
        case Same(_, opposite=True):
            return False, not checked(label, value, bool, ConfigError)
    return False, _length(name, value) if option_of(name) in _LENGTHS else value


def _length(name: str, value: Any) -> Any:
    if str(value).lower() == "auto" or (name, str(value)) == ("max_model_len", "-1"):
        return None  # by default a request may already be as long as the model and the cache allow
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    return value
