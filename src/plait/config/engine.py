"""The options of an engine, under SGLang's names."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from plait.config.flags import NAMES, option_of, translated, treatment_of
from plait.config.logs import level_named, start_logging
from plait.config.server import SERVER_OPTIONS
from plait.protocol.errors import ConfigError, checked, shown, unknown_name
from plait.protocol.limits import MAX_DRAFTS, MOST_RANKS

DTYPES = {"float16": "float16", "half": "float16", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}

FP8_NAMES = ("fp8", "fp8_e4m3")

_WORDS = {
    "kv_cache_dtype": ("auto", *FP8_NAMES, "bf16", "bfloat16", "float16"),  # a 16-bit one must be the model's
    "load_format": ("auto", "safetensors", "dummy"),
    "model_impl": ("auto", "transformers", "native", "sglang", "vllm"),  # the last three mean the same
    "sampling_defaults": ("model", "openai"),
}
_Count = Annotated[int, Meta(ge=1, lt=2**31)]
_Share = Annotated[float, Meta(gt=0, le=1)]


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    model_path: str
    revision: str | None = None
    tokenizer_path: str | None = None
    download_dir: str | None = None
    model_impl: str = "auto"
    trust_remote_code: bool = False
    is_embedding: bool = False
    language_model_only: bool = False
    quantization: str | None = None
    sampling_defaults: str = "model"
    generation_config: str = "auto"  # or "vllm" for no sampling defaults, or a folder
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    device: str = "auto"
    base_gpu_id: Annotated[int, Meta(ge=0, le=99)] = 0
    tp_size: Annotated[int, Meta(ge=1, le=MOST_RANKS)] = 1
    dist_timeout: Annotated[float, Meta(ge=1, le=1e6)] = 10  # seconds that a rank may be silent or keep others waiting
    load_format: str = "auto"
    json_model_override_args: str | dict[str, Any] = "{}"
    context_length: _Count | None = None
    max_total_tokens: _Count | None = None
    mem_fraction_static: _Share | None = None
    gpu_memory_utilization: _Share | None = None
    max_running_requests: Annotated[int, Meta(ge=1, le=4096)] | None = None
    chunked_prefill_size: Annotated[int, Meta(lt=2**31)] | None = None  # -1: as long as the longest request
    max_queued_requests: _Count | None = None
    schedule_low_priority_values_first: bool = False
    disable_radix_cache: bool = False
    disable_cuda_graph: bool = False
    disable_decode_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False
    skip_tokenizer_init: bool = False
    incremental_streaming_output: bool = False
    stream_interval: _Count = 1
    random_seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    allow_auto_truncate: bool = False
    preferred_sampling_params: str | dict[str, Any] = "{}"
    chat_template: str | None = None
    default_chat_template_kwargs: str | dict[str, Any] = "{}"
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_draft_model_revision: str | None = None
    speculative_num_steps: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)] | None = None
    speculative_num_draft_tokens: Annotated[int, Meta(ge=2, le=MAX_DRAFTS + 1)] | None = None
    speculative_eagle_topk: Annotated[int, Meta(ge=1, le=16)] | None = None
    speculative_config: str | dict[str, Any] = "{}"

    @classmethod
    def parse(cls, options: Mapping[str, Any], spelled: Callable[[str], str] = str) -> Self:
        """Checks a user's options, under either engine's names. None means the default."""
        types = {field.name: field.type for field in msgspec.structs.fields(cls)}
        values: dict[str, Any] = {}
        ignored = []
        for name, given in options.items():
            option, label = option_of(name), spelled(name)
            if option not in types and option not in SERVER_OPTIONS and not treatment_of(name):
                raise ConfigError(unknown_name("option", name, [*types, *NAMES]))
            if given is None:
                continue
            unused, value = translated(name, given, label)
            if option == "log_level":
                start_logging(level_named(value))
            elif option == "dp_size":
                if str(value) != "1":
                    raise ConfigError(
                        f"{label} {shown(value)} is not supported: an engine is one replica, and "
                        "`plait serve --dp-size` runs several; give 1, or leave it out."
                    )
            elif option in SERVER_OPTIONS and re.search("key|ssl", option):
                raise ConfigError(f"{label} protects a port, and an Engine opens none; use `plait serve`.")
            elif unused or option in SERVER_OPTIONS:
                ignored.append(label + "=False" * (given is False))
            elif value is not None:
                value = checked(label, value, types[option], ConfigError)
                if values.setdefault(option, value) != value:
                    raise ConfigError(f"{label} disagrees with another name for {option}; give only one of them.")
        if "model_path" not in values:
            raise ConfigError(f"No model was named; give {spelled('model_path')}, a folder or a hub id.")
        if values.get("base_gpu_id") and values.get("device", "auto") in ("auto", "cuda"):
            values["device"] = f"cuda:{values['base_gpu_id']}"
        config = cls(**values)
        if ignored:
            logging.getLogger(__name__).warning("Ignored, since plait has no use for them: %s.", ", ".join(ignored))
        return config

    def __post_init__(self) -> None:
        if self.dtype.lower() not in ("auto", *DTYPES):
            raise ConfigError(unknown_name("dtype", self.dtype, ["auto", *DTYPES]))
        for name, words in _WORDS.items():
            if getattr(self, name) not in words:
                raise ConfigError(unknown_name(name, getattr(self, name), words))
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", self.device):
            raise ConfigError(f"Unknown device {shown(self.device)}; use auto, cpu, cuda or cuda:N.")
        if self.base_gpu_id and self.device != f"cuda:{self.base_gpu_id}":
            raise ConfigError(f"base_gpu_id {self.base_gpu_id} and device {self.device} disagree; leave one out.")
        chunk = self.chunked_prefill_size
        if chunk is not None and chunk < 1 and chunk != -1:
            raise ConfigError(f"chunked_prefill_size cannot be {chunk}; give a number of tokens, or -1 for no chunks.")

    @property
    def overrides(self) -> Mapping[str, Any]:
        return json_option("json_model_override_args", self.json_model_override_args)


def json_option(name: str, given: str | dict[str, Any]) -> Mapping[str, Any]:
    try:
        return msgspec.convert(json.loads(given) if isinstance(given, str) else given, dict[str, Any])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{name} must be a JSON object ({error}).") from None
