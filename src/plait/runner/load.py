"""From a description to a runner that is ready. All that can be refused is refused before weights are read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from plait.checkpoint.files import list_tensors
from plait.checkpoint.layouts import usual_layout
from plait.checkpoint.sources import FileWeights, RandomWeights, Survey
from plait.config.blueprint import Blueprint, Part
from plait.config.families import find_family
from plait.config.memory import MemoryPlan, plan_memory
from plait.config.spec import ModelSpec
from plait.config.states import Recurrent
from plait.layers.kit import Kit, WeightSource
from plait.models import Assistant, Model, build_model
from plait.ops import ops_for
from plait.ops.interface import Ops
from plait.protocol.errors import ConfigError
from plait.runner.device import choose_device, free_bytes
from plait.runner.runner import Runner
from plait.runner.sizing import choose_limits, table_home
from plait.speculative.assistant import Assisted
from plait.speculative.built_in import BuiltIn
from plait.speculative.drafter import Drafter, Shared
from plait.speculative.lookup import Lookup
from plait.speculative.standalone import Standalone
from plait.state.ranks import OneRank


def survey_model(spec: ModelSpec, memory: MemoryPlan | None = None) -> tuple[Survey, Model | Assistant]:
    """The model's weights, and an outline of it that holds no memory."""
    survey, nowhere = Survey(), torch.device("meta")
    kit = Kit(spec, memory or plan_memory(spec.layers, spec.dtype), survey, ops_for(nowhere), OneRank(), nowhere)
    return survey, build_model(kit)


def load_runner(blueprint: Blueprint, ops: Ops | None = None) -> Runner:
    """`ops` replaces the device's own back end."""
    device, memory = choose_device(blueprint.config.device), blueprint.memory
    parts, surveys = list(zip(blueprint.parts, (memory, memory.for_drafter), strict=False)), []
    for part, plan in parts:
        with part.errors():
            surveys.append(survey_model(part.spec, plan))
    weights = [weight for survey, _ in surveys for weight in survey.weights.values()]
    free, size = free_bytes(device), sum(survey.bytes for survey, _ in surveys)
    tables = sum(survey.table_bytes for survey, _ in surveys)
    home = table_home(blueprint, device, tables, free - size)
    limits = choose_limits(
        blueprint,
        gpu=device.type == "cuda",
        free=free,
        weights=size + (tables if home == "device" else 0),
        widest=max(weight.shape[0] for weight in weights if weight.split == 0),
    )
    kits = []
    for (part, plan), (survey, outline) in zip(parts, surveys, strict=True):
        with part.errors():
            source = _weights(blueprint, part, survey, outline.unused_tensors, device)
        if source is None:
            # A fine-tune that trained its own output layer but kept the config; transformers unties it too.
            fields = replace(part.spec.fields, values={**part.spec.fields.values, "tie_word_embeddings": False})
            untied = replace(part, spec=replace(part.spec, fields=fields))
            return load_runner(replace(blueprint, parts=tuple(untied if p is part else p for p, _ in parts)), ops)
        kits.append(Kit(part.spec, plan, source, ops or ops_for(device), OneRank(), device, home == "pinned"))
    try:
        with blueprint.parts[-1].errors():
            make_drafter = _load_drafter(blueprint, kits)
        model = build_model(kits[0])
        return Runner(model, kits[0], limits, make_drafter and partial(make_drafter, model))
    except (torch.OutOfMemoryError, MemoryError):
        raise ConfigError(
            f"{device} ran out of memory while the model was loading; "
            "stop whatever else is using it, or lower mem_fraction_static."
        ) from None


def _weights(
    blueprint: Blueprint, part: Part, survey: Survey, unused: str, device: torch.device
) -> WeightSource | None:
    """None if the checkpoint has two different tensors where the config ties them."""
    if blueprint.config.load_format == "dummy":
        return RandomWeights(device)
    stored = usual_layout(list_tensors(part.source), find_family(part.spec.architecture)[1].renames)
    if part.spec.follows and stored.keys().isdisjoint(survey.weights):
        raise ConfigError(f"{part.source.name} has no multi-token prediction layer among its tensors; use NGRAM.")
    twins = survey.twins(stored)
    stored = twins | stored  # of two tied tensors, a checkpoint may keep either
    survey.check(stored, unused)
    files = FileWeights(stored)
    return files if all(files.same_values(stored[name], twin) for name, twin in twins.items()) else None


def _load_drafter(blueprint: Blueprint, kits: list[Kit]) -> Callable[[Model, Shared], Drafter] | None:
    if (speculation := blueprint.speculation) is None:
        return None
    if blueprint.drafter is None:
        return lambda target, shared: Lookup(shared, speculation.matches)
    targets, kit = kits
    model, width = build_model(kit), targets.spec.hidden_size
    if kit.spec.assists or kit.spec.follows:
        return lambda target, shared: (Assisted if kit.spec.assists else BuiltIn)(
            shared, model, target, width, kit.dtype
        )
    recurrent = any(isinstance(states[0], Recurrent) for states in kit.spec.layers)
    return lambda target, shared: Standalone(shared, model, recurrent)
