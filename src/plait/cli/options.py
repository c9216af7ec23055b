"""Groups of flags that several commands share. A command receives each group as one dictionary."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from plait.config.flags import as_flag
from plait.protocol.errors import ConfigError

Flags = Mapping[str, tuple[Any, str, *tuple[str, ...]]]  # name -> its type, its help, other spellings

DESCRIBING_FLAGS: Flags = {
    "model_path": (str, "A folder or a Hugging Face hub id.", "--model"),
    "revision": (str, "A branch, tag or commit of the hub id."),
    "download_dir": (str, "Where downloads go. Default: the Hugging Face cache."),
    "dtype": (str, "auto, bfloat16, float16 or float32."),
    "quantization": (str, "fp8, int8 or int4 rounds the weights as they load. Default: the checkpoint's format."),
    "kv_cache_dtype": (str, "fp8 halves the cache of keys and values. Default: the model's dtype."),
    "model_impl": (str, "auto, native or transformers: whose layers run the model."),
    "trust_remote_code": (bool, "Let the transformers fallback run the checkpoint's own code."),
    "is_embedding": (bool, "Load the model for embeddings alone."),
    "language_model_only": (bool, "Take no notice of its image and audio parts."),
    "sampling_defaults": (str, "model, or openai to leave generation_config.json's out."),
    "generation_config": (str, "auto, vllm to leave generation_config.json's defaults out, or a folder with another."),
    "json_model_override_args": (str, "A JSON object that overrides config.json."),
    "context_length": (int, "The longest request, in tokens. Default: the model's."),
}
ENGINE_FLAGS: Flags = {
    **DESCRIBING_FLAGS,
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "base_gpu_id": (int, "The GPU to use, or the first of them."),
    "tp_size": (int, "GPUs, or a CPU's processes, that share the model.", "--tp", "--tensor-parallel-size"),
    "dist_timeout": (float, "Seconds after which a silent rank counts as lost. Default: 10."),
    "tokenizer_path": (str, "A folder or a hub id. Default: the model's."),
    "load_format": (str, "auto, or dummy for random weights."),
    "max_total_tokens": (int, "Size the cache for this many tokens. Default: from free memory."),
    "mem_fraction_static": (float, "The share of free memory for weights and cache."),
    "gpu_memory_utilization": (float, "The share of the whole GPU for weights, cache and working space."),
    "max_running_requests": (int, "Requests in a batch. Default: 256 on a GPU, 64 on a CPU."),
    "chunked_prefill_size": (int, "Tokens in a step, or -1 for no limit. Default: 8192 on a GPU, 512 on a CPU."),
    "disable_radix_cache": (bool, "Do not reuse prefixes."),
    "disable_cuda_graph": (bool, "Capture no graphs: a sooner start, and slower steps."),
    "disable_decode_cuda_graph": (bool, "Capture none for steps without prompts."),
    "disable_prefill_cuda_graph": (bool, "Capture none for steps with prompts."),
    "speculative_algorithm": (str, "NGRAM, STANDALONE or NEXTN. Default: what the draft model is for."),
    "speculative_draft_model_path": (str, "A smaller model, or an assistant.", "--speculative-draft-model"),
    "speculative_draft_model_revision": (str, "A branch, tag or commit of the draft model."),
    "speculative_num_steps": (int, "Drafts in a row. Default: as many as pay, down to none."),
    "speculative_num_draft_tokens": (int, "Tokens verified in a round. Default: steps times top-k, plus 1."),
    "speculative_eagle_topk": (int, "Above 1, drafts form a tree of this width."),
    "speculative_config": (str, "The options above as vLLM's JSON object."),
}
SAMPLING_FLAGS: Flags = {
    "max_new_tokens": (int, "Default: until the model stops or the context ends.", "--max-tokens"),
    "temperature": (float, "0 is greedy. Default: the model's for chat, else 1."),
    "top_p": (float, "Sample from the likeliest tokens that hold this much probability."),
    "top_k": (int, "Sample from this many tokens."),
    "min_p": (float, "Drop tokens less likely than this share of the best."),
    "repetition_penalty": (float, "Above 1 discourages tokens already seen."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "Stop at this text. May be repeated."),
}
SERVE_GROUPS: Mapping[str, Flags] = {
    "server": {
        "config": (str, "A YAML file of flags. The command line wins."),
        "host": (str, "The address to listen on. Default: 127.0.0.1."),
        "port": (int, "Default: 30000. 0 picks a free one."),
        "dp_size": (int, "Replicas of the engine behind the one port, on Ray. Default: 1, with no Ray."),
        "served_model_name": (list[str], "Names for /v1/models. Default: the model's path."),
        "api_key": (list[str], "Keys, one of which clients must send. Default: PLAIT_API_KEY or VLLM_API_KEY."),
        "admin_api_key": (
            str,
            "The one key that may flush the cache and abort requests. Default: PLAIT_ADMIN_API_KEY.",
        ),
        "ssl_certfile": (str, "Serve HTTPS with this PEM certificate."),
        "ssl_keyfile": (str, "Its private key, if that is a separate file."),
        "allowed_origins": (list[str], "Web origins that may call the server, or a JSON list of them. Default: all."),
        "metrics_names": (str, "sglang or vllm: whose names /metrics uses. Default: sglang."),
        "log_level": (str, "debug, info, warning, error or critical. Default: info."),
        "log_requests": (bool, "Log each request with its body."),
        "watchdog_timeout": (float, "Seconds after which a step counts as stuck. Default: 300."),
        "drain_timeout": (float, "Seconds that running requests get at shutdown. Default: 30."),
        "keep_alive_interval": (float, "Seconds between comments in a silent stream; 0 for none. Default: 10."),
    },
    "engine": ENGINE_FLAGS,
    "requests": {
        "chat_template": (str, "A Jinja file, in place of the model's template."),
        "default_chat_template_kwargs": (str, "A JSON object of variables for the template."),
        "tool_call_parser": (str, "The format of tool calls. Default: auto, from the template."),
        "reasoning_parser": (str, "The format of reasoning. Default: auto, from the template."),
        "preferred_sampling_params": (str, "A JSON object of defaults for sampling."),
        "random_seed": (int, "Seeds the requests that bring no seed."),
        "allow_auto_truncate": (bool, "Cut a request that is too long, and do not refuse it."),
        "max_queued_requests": (int, "Refuse requests while this many wait."),
        "schedule_low_priority_values_first": (bool, "A lower priority goes first, as in vLLM."),
        "stream_interval": (int, "Tokens between the events of a stream. Default: 1."),
        "skip_tokenizer_init": (bool, "Take and give token ids only."),
        "incremental_streaming_output": (bool, "/generate streams what is new, and not all so far."),
    },
}


def require_model(engine: dict[str, Any]) -> dict[str, Any]:
    if engine["model_path"] is None:
        raise ConfigError("No model was named; give --model-path, with a folder or a hub id.")
    return engine


def one_model(engine: dict[str, Any], name: str | None) -> dict[str, Any]:
    """For a command that also takes the model as an argument."""
    if name is not None and engine["model_path"] not in (None, name):
        raise ConfigError("Two models were named; give MODEL or --model-path, and not both.")
    return require_model({**engine, "model_path": engine["model_path"] if name is None else name})


def with_flags(**groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces each named parameter of a command by its group's flags. Flags not given are None."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            grouped = {group: {name: given.pop(name) for name in flags} for group, flags in groups.items()}
            command(**given, **grouped)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        added = [_parameter(name, group, *flag) for group, flags in groups.items() for name, flag in flags.items()]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


def _parameter(name: str, group: str, kind: Any, help_text: str, *spellings: str) -> inspect.Parameter:
    option = typer.Option(as_flag(name), *spellings, help=help_text, rich_help_panel=group.title())
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
