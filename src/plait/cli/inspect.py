"""plait inspect"""

import json
from dataclasses import asdict, replace
from typing import Annotated, Any

import msgspec
import typer

from plait.cli.options import DESCRIBING_FLAGS, ENGINE_FLAGS, one_model, with_flags
from plait.cli.report import report
from plait.cli.terminal import print_text
from plait.config.describe import describe_named
from plait.config.engine import EngineConfig
from plait.config.gpus import GPU_NAMES, find_gpu
from plait.config.plan import Plan, make_plan
from plait.config.spec import ModelSpec
from plait.config.support import choose_implementation
from plait.protocol.errors import ConfigError

_SIZING = ("mem_fraction_static", "gpu_memory_utilization", "chunked_prefill_size")
_FLAGS = {**DESCRIBING_FLAGS, **{name: ENGINE_FLAGS[name] for name in _SIZING}}


@with_flags(engine=_FLAGS)
def inspect(
    engine: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="A folder, a hub id or a config file.")] = None,
    gpu: Annotated[str | None, typer.Option(help=f"Plan for a size, such as 24GB, or {', '.join(GPU_NAMES)}.")] = None,
    bandwidth: Annotated[float | None, typer.Option(help="Of the GPU's memory, in GB/s.")] = None,
    tp_size: Annotated[
        int, typer.Option("--tp-size", "--tp", "--tensor-parallel-size", min=1, max=4096, help="GPUs to split it over.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say what a model is, whether plait serves it and whether it fits, from its config alone."""
    if bandwidth is not None and gpu is None:
        raise ConfigError("--bandwidth belongs to a GPU; give --gpu too.")
    config, card = EngineConfig.parse(one_model(engine, name)), None if gpu is None else find_gpu(gpu, bandwidth)
    spec = describe_named(config)
    served = _served(spec, msgspec.structs.replace(config, tp_size=tp_size))
    plan = make_plan(
        replace(spec, context_length=served["context_length"] or spec.context_length), config, tp_size, card
    )
    found = {**spec.to_dict(), "served": served, "plan": _plan(plan)}
    print_text((json.dumps(found, indent=2) if as_json else report(config.model_path, spec, found)) + "\n")


def _served(spec: ModelSpec, config: EngineConfig) -> dict[str, Any]:
    try:
        support = choose_implementation(spec, config)
    except ConfigError as error:
        return {"by": None, "reason": str(error), "context_length": None}
    by = "transformers" if support.fallback else "native"
    reason = support.fallback or f"as the family {spec.family}" + ", and only as a drafter" * spec.assists
    return {"by": by, "reason": reason, "context_length": support.spec.context_length}


def _plan(plan: Plan) -> dict[str, Any]:
    rate = plan.fit and plan.fit.gpu.bytes_per_second
    moved = {"first": plan.first_token_bytes, "last": plan.last_token_bytes, "batched": plan.batched_token_bytes}
    limits = {name: round(rate / size, 1) if size else None for name, size in moved.items()} if rate else None
    return {**asdict(plan), "tokens_per_second": limits}
