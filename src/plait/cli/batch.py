"""plait batch"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from plait.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, SERVE_GROUPS, with_flags
from plait.cli.terminal import print_text
from plait.cli.text import Raw, System, check_prompting
from plait.config.engine import EngineConfig
from plait.config.flags import as_flag

if TYPE_CHECKING:
    from plait.batch.job import Answer

_REQUEST_FLAGS = {
    name: SERVE_GROUPS["requests"][name]
    for name in (
        *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
        *("preferred_sampling_params", "allow_auto_truncate"),
    )
}


@with_flags(engine=ENGINE_FLAGS, requests=_REQUEST_FLAGS, sampling=SAMPLING_FLAGS)
def batch(
    engine: dict[str, Any],
    requests: dict[str, Any],
    sampling: dict[str, Any],
    input_file: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="JSON Lines of OpenAI's batch requests or of prompts, CSV or Parquet."),
    ],
    output_file: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="JSON Lines in OpenAI's batch format. A partial one is resumed.")
    ],
    prompt_column: Annotated[str, typer.Option(help="The column or key of plain prompts.")] = "prompt",
    id_column: Annotated[
        str | None, typer.Option(help="What becomes custom_id. Default: custom_id, id, or the row's number.")
    ] = None,
    system: System = None,
    raw: Raw = False,
    ray_address: Annotated[str | None, typer.Option(help="Run on the Ray cluster at HOST:PORT, or auto.")] = None,
    dp_size: Annotated[
        int | None,
        typer.Option(
            "--dp-size", "--data-parallel-size", min=1, help="Engines, on Ray. Default: 1, or all that a cluster holds."
        ),
    ] = None,
) -> None:
    """Answer every row of a file."""
    from plait.batch.job import run_job
    from plait.batch.rows import Source

    check_prompting(sampling, system, raw)
    config = EngineConfig.parse({**engine, **requests}, as_flag)
    given = {"max_tokens": sampling.pop("max_new_tokens"), **sampling, "system": system, "raw": raw or None}
    style = {name: value for name, value in given.items() if value is not None}
    answer = _answerer(config, ray_address, dp_size)
    output = run_job(Source(input_file, config.model_path, style, prompt_column, id_column), output_file, answer)
    first = f" The first is {output.first_failure}" * bool(output.failed)
    print_text(f"{output.rows - output.failed:,} rows answered, {output.failed:,} failed.{first}\n")


def _answerer(config: EngineConfig, ray_address: str | None, dp_size: int | None) -> "Answer":
    if ray_address is None and dp_size in (None, 1):
        from plait.batch.worker import answer_here

        return partial(answer_here, config)
    from plait.cluster.connect import require_ray

    require_ray()
    from plait.cluster.data import answer_on_ray

    return partial(answer_on_ray, ray_address, dp_size, config)
