"""plait serve"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli.options import ENGINE_FLAGS, Flags, one_model, with_flags
from plait.cli.terminal import print_text
from plait.config.engine import EngineConfig
from plait.protocol.errors import ConfigError

if TYPE_CHECKING:
    from plait.engine.frontend import Frontend

_SERVING_FLAGS: Flags = {
    **ENGINE_FLAGS,
    "skip_tokenizer_init": (bool, "Take and give token ids only."),
    "incremental_streaming_output": (bool, "/generate streams what is new, and not all so far."),
}


@with_flags(engine=_SERVING_FLAGS)
def serve(
    engine: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model-path.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 30000,
    served_model_name: Annotated[str | None, typer.Option(help="The name in /v1/models.")] = None,
    watchdog_timeout: Annotated[float, typer.Option(help="Seconds after which a step counts as stuck.")] = 300,
) -> None:
    """Serve a model over HTTP, with OpenAI's routes and SGLang's."""
    if not watchdog_timeout >= 1:  # written so that NaN fails too
        raise ConfigError(f"--watchdog-timeout cannot be {watchdog_timeout:g}; give at least 1 second.")
    config = EngineConfig.parse(one_model(engine, name))
    from plait.server import lifecycle

    lifecycle.serve(config, host, port, served_model_name, watchdog_timeout, _announce)


def _announce(frontend: "Frontend", url: str) -> None:
    info = frontend.info()
    print_text(
        f"Serving {info['model_path']} at {url} ({info['dtype']} on {info['device']}, "
        f"context {info['context_length']:,}, cache {info['max_total_num_tokens']:,} tokens)\n"
    )
