"""Groups of flags that several commands share. A command receives each group as one dictionary."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from plait.protocol.errors import ConfigError

Flags = Mapping[str, tuple[Any, str, *tuple[str, ...]]]  # name -> its type, its help, other spellings

DESCRIBING_FLAGS: Flags = {
    "model_path": (str, "A folder or a Hugging Face hub id.", "--model"),
    "revision": (str, "A branch, tag or commit of the hub id."),
    "dtype": (str, "auto, bfloat16, float16 or float32."),
    "quantization": (str, "The weights' format. Default: the checkpoint's."),
    "model_impl": (str, "auto, native or transformers: whose layers run the model."),
    "trust_remote_code": (bool, "Let the transformers fallback run the checkpoint's own code."),
    "is_embedding": (bool, "Load the model for embeddings alone."),
    "language_model_only": (bool, "Take no notice of its image and audio parts."),
    "sampling_defaults": (str, "model, or openai to leave generation_config.json's out."),
    "json_model_override_args": (str, "A JSON object that overrides config.json."),
    "context_length": (int, "The longest request, in tokens. Default: the model's."),
}
ENGINE_FLAGS: Flags = {
    **DESCRIBING_FLAGS,
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "load_format": (str, "auto, or dummy for random weights."),
    "max_total_tokens": (int, "Size the cache for this many tokens. Default: from free memory."),
    "mem_fraction_static": (float, "The share of free memory for weights and cache."),
    "max_running_requests": (int, "Requests in a batch. Default: 256 on a GPU, 64 on a CPU."),
    "chunked_prefill_size": (int, "Tokens in a step, or -1 for no limit. Default: 8192 on a GPU, 512 on a CPU."),
    "disable_radix_cache": (bool, "Do not reuse prefixes."),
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
    option = typer.Option("--" + name.replace("_", "-"), *spellings, help=help_text, rich_help_panel=group.title())
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
