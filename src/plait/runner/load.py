"""From a description to a runner that is ready. All that can be refused is refused before weights are read."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from plait.checkpoint.loader import Loader, NativeLoader
from plait.config.blueprint import Blueprint, Part
from plait.config.kinds import RECURRENT
from plait.config.memory import MemoryPlan, Place
from plait.config.sizing import choose_limits
from plait.layers.kit import Kit
from plait.ops import ops_for
from plait.ops.interface import Ops
from plait.protocol.errors import size_text
from plait.protocol.limits import Limits
from plait.runner.device import rank_device, table_home, usable_share
from plait.runner.rehearsal import rehearse
from plait.runner.runner import Runner
from plait.speculative.assistant import Assisted
from plait.speculative.built_in import BuiltIn
from plait.speculative.drafter import Drafter, Shared
from plait.speculative.lookup import Lookup
from plait.speculative.standalone import Standalone
from plait.state.ranks import ALONE, Ranks

_LOG = logging.getLogger(__name__)


def load_runner(
    blueprint: Blueprint,
    ops: Ops | None = None,
    rehearsed: bool = False,
    wait: Callable[[], None] = lambda: None,
    ranks: Ranks = ALONE,
) -> Runner:
    """`ops` replaces the device's own back end. One that is not `rehearsed` compiles some kernels at first use.

    It calls `wait` before whatever is slow, which may raise to give up. All `ranks` load at once, and take the
    limits that the one with the least room allows.
    """
    if any(part.fallback for part in blueprint.parts):
        wait()  # also because two threads cannot import transformers at once
    device, memory = rank_device(blueprint.config, ranks.index), blueprint.memory
    ops = ops or ops_for(device)
    sharing = [ranks if part.ranks == ranks.count else ALONE for part in blueprint.parts]
    parts, loaders = list(zip(blueprint.parts, (memory, memory.for_drafter), sharing, strict=False)), []
    for part, plan, own in parts:
        with part.errors():
            loaders.append(_loader(part, plan, own, blueprint.config.load_format == "dummy", device.type == "cuda"))
    free = ranks.least(usable_share(blueprint.config, device))

    def fit() -> tuple[str, Limits]:
        size, tables = sum(loader.bytes for loader in loaders), sum(loader.table_bytes for loader in loaders)
        home = table_home(blueprint, device, tables, free - size)
        most = -ranks.least(-size - tables * (home == "device"))
        return home, choose_limits(blueprint, gpu=device.type == "cuda", free=free, weights=most)

    fit()
    wait()
    sources = []
    for part, loader in zip(blueprint.parts, loaders, strict=True):
        with part.errors():
            source = loader.open(device)
        if not ranks.least(source is not None) or source is None:
            # A fine-tune that trained its own output layer but kept the config; transformers unties it too.
            fields = replace(part.spec.fields, values={**part.spec.fields.values, "tie_word_embeddings": False})
            untied = replace(part, spec=replace(part.spec, fields=fields))
            blueprint = replace(blueprint, parts=tuple(untied if p is part else p for p in blueprint.parts))
            return load_runner(blueprint, ops, rehearsed, wait, ranks)
        sources.append(source)
    (home, limits), scales = fit(), dict[Place, torch.Tensor]()
    kits = [
        Kit(part.spec, plan, source, ops, own, device, home == "pinned", scales)
        for (part, plan, own), source in zip(parts, sources, strict=True)
    ]
    models: list[Any] = []
    for part, loader, kit in reversed(list(zip(blueprint.parts, loaders, kits, strict=True))):
        _LOG.info("Loading %s of weights from %s onto %s", size_text(loader.bytes), part.source.name, device)
        with part.errors():  # the drafter first, since it fails sooner
            models.insert(0, loader.build(kit))
    torch.cuda.empty_cache()  # of what the weights came through, which a capture could not free
    graphs = all(loader.replayable for loader in loaders) and (device.type == "cpu" or ranks.capturable)
    if graphs and device.type == "cuda" and limits.graphed_kinds:
        _LOG.info("Compiling kernels and capturing graphs, which is slowest the first time")
    runner = Runner(models[0], kits[0], limits, _drafter(blueprint, models, kits[0].dtype), graphs)
    if rehearsed and device.type == "cuda":
        rehearse(runner, blueprint.target.spec)
    ranks.least(0)  # from here on, a rank that keeps the others waiting has hung
    return runner


def _loader(part: Part, plan: MemoryPlan, ranks: Ranks, random: bool, gpu: bool) -> Loader:
    if not part.fallback:
        return NativeLoader(part, plan, ranks, random, gpu)
    from plait.fallback.loader import FallbackLoader  # transformers' models are slow to import

    return FallbackLoader(part, random)


def _drafter(blueprint: Blueprint, models: list[Any], dtype: torch.dtype) -> Callable[[Shared], Drafter] | None:
    if (speculation := blueprint.speculation) is None:
        return None
    if blueprint.drafter is None:
        return lambda shared: Lookup(shared, speculation.matches)
    (target, model), spec, width = models, blueprint.drafter.spec, blueprint.target.spec.hidden_size
    if spec.assists or spec.follows:
        return lambda shared: (Assisted if spec.assists else BuiltIn)(shared, model, target, width, dtype)
    return lambda shared: Standalone(shared, model, RECURRENT in spec.kinds)
