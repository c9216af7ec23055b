"""plait serve"""

from functools import partial
from typing import Any

import typer

from plait.cli.launch import read_launch
from plait.cli.terminal import print_text
from plait.config.launch import launch_configs
from plait.config.server import ServerConfig
from plait.protocol.errors import ConfigError, size_text
from plait.protocol.limits import Limits


def serve(context: typer.Context) -> None:
    """Serve a model over HTTP. It takes SGLang's flags and vLLM's."""
    options, file = read_launch(context.args)
    try:
        config, settings = launch_configs(options)
    except ConfigError as error:
        raise ConfigError(f"In {file} or on the command line: {error}") if file else error from None
    if settings.dp_size == 1:
        from plait.server.lifecycle import serve as run
    else:
        from plait.cluster.connect import require_ray

        require_ray()
        from plait.cluster.local import serve as run
    run(config, settings, partial(_announce, settings))


def _announce(settings: ServerConfig, info: dict[str, Any], limits: Limits, url: str) -> None:
    """Scripts read up to the line that holds the URL, so that is the last."""
    drafter = " ".join(filter(None, (info["speculative_algorithm"], info["speculative_draft_model_path"])))
    tokens, longest, memory = info["max_total_num_tokens"], limits.request_tokens, limits.memory
    rows = {
        "model": f"{info['model_path']}, {info['dtype']} on {info['device']}"
        + ", for embeddings and scores" * info["is_embedding"]
        + ", on transformers' layers" * (info["model_impl"] == "transformers"),
        "drafter": drafter,
        "replicas": f"{settings.dp_size}, each with the following" * (settings.dp_size > 1),
        "ranks": f"{info['tp_size']}, each with this memory" * (info["tp_size"] > 1),
        "memory": f"{size_text(memory.weights)} weights + {size_text(memory.working)} working space + "
        f"{size_text(memory.cache)} cache, of {size_text(memory.free)}",
        "cache": f"{tokens:,} tokens" if tokens else "",
        "requests": f"{info['max_running_requests']:,} at once, of up to {longest:,} tokens",
        "parsers": f"tools: {info['tool_call_parser'] or 'none'}; reasoning: {info['reasoning_parser'] or 'none'}"
        * (not info["is_embedding"]),
        "serving": f"{', '.join(settings.served_model_names) or info['model_path']} at {url}"
        + " (needs an API key)" * bool(settings.api_keys),
    }
    print_text("".join(f"{label:<10}{text}\n" for label, text in rows.items() if text))
