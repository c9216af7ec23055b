"""plait bench"""

import json
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Any

import typer

from plait.cli.bench_url import LOAD_FLAGS, bench_url
from plait.cli.options import ENGINE_FLAGS, with_flags
from plait.config.families import all_presets
from plait.config.flags import as_flag
from plait.protocol.errors import ConfigError

_PRESETS = ", ".join(all_presets())


@with_flags(load=LOAD_FLAGS, engine=ENGINE_FLAGS)
def bench(
    load: dict[str, Any],
    engine: dict[str, Any],
    preset: Annotated[str | None, typer.Option(help=f"Random weights in a known shape: {_PRESETS}.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="decode, offline, prefill or agent. Default: all but agent; with --url, offline."),
    ] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Timed runs, after one to warm up. Default: 3.")] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="Resize offline (256), prefill (8) and agent (16).")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON and not a table.")] = False,
) -> None:
    """Measure tokens/s, beside the hardware's limit; or with --url, a server under load."""
    if load["url"] is None:
        _refuse(load, "is for measuring a server; give --url too, or leave it out.")
        _bench_engine(engine, preset, workload or [], repeats or 3, requests, as_json)
    else:
        local = {**engine, "preset": preset, "repeats": repeats}
        _refuse(local, "is for a model that this command loads, and --url names a running server; leave one out.")
        bench_url(load, workload or [], requests, as_json)


def _refuse(flags: dict[str, Any], reason: str) -> None:
    for name, value in flags.items():
        if value is not None:
            raise ConfigError(f"{as_flag(name)} {reason}")


def _bench_engine(
    engine: dict[str, Any], preset: str | None, names: list[str], repeats: int, requests: int | None, as_json: bool
) -> None:
    if (preset is None) == (engine["model_path"] is None):
        raise ConfigError(f"Give either --model-path or --preset ({_PRESETS}), or a server's --url.")
    from plait.bench.run import preset_folder, run_benchmark

    name = preset or engine["model_path"]
    with ExitStack() as stack:
        if preset is not None:
            if engine["load_format"] not in (None, "dummy"):
                raise ConfigError("A preset has no weights to load; leave out --load-format, or give --model-path.")
            engine |= {"model_path": stack.enter_context(preset_folder(preset)), "load_format": "dummy"}
        report = run_benchmark(engine, names, repeats, requests)
    if as_json:
        print(json.dumps({"model": name, **asdict(report)}))
        return
    hardware = report.hardware
    print(
        f"{name} in {report.dtype} on {hardware.name} "
        f"({hardware.bytes_per_second / 1e9:,.0f} GB/s, {hardware.flops_per_second / 1e12:,.2f} TFLOP/s)"
    )
    print(f"{'workload':<10}{'tokens/s':>12}{'limit':>12}{'of limit':>10}")
    for row in report.measurements:
        share = row.tokens_per_second / row.limit
        reused = "" if row.reused is None else f"  {row.reused:.1%} of reusable tokens reused"
        print(f"{row.workload:<10}{row.tokens_per_second:>12,.1f}{row.limit:>12,.1f}{share:>10.0%}{reused}")
