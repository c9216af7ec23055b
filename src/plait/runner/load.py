"""From a description to a runner that is ready. All that can be refused is refused before weights are read."""

from dataclasses import replace

import torch

from plait.checkpoint.files import list_tensors
from plait.checkpoint.sources import FileWeights, RandomWeights, Survey, same_values
from plait.config.engine import EngineConfig
from plait.config.memory import plan_memory
from plait.config.source import ModelSource
from plait.config.spec import ModelSpec
from plait.layers.kit import Kit, WeightSource
from plait.models import Model, build_model
from plait.ops import ops_for
from plait.ops.interface import Ops
from plait.protocol.errors import ConfigError
from plait.runner.device import choose_device, free_bytes
from plait.runner.runner import Runner
from plait.runner.sizing import choose_limits
from plait.state.ranks import OneRank


def survey_model(spec: ModelSpec) -> tuple[Survey, Model]:
    """The model's weights, and an outline of it that holds no memory."""
    survey, nowhere = Survey(), torch.device("meta")
    memory = plan_memory(spec.layers, spec.dtype)
    return survey, build_model(Kit(spec, memory, survey, ops_for(nowhere), OneRank(), nowhere))


def load_runner(config: EngineConfig, source: ModelSource, spec: ModelSpec, ops: Ops | None = None) -> Runner:
    """`ops` replaces the device's own back end."""
    device = choose_device(config.device)
    memory = plan_memory(spec.layers, spec.dtype)
    survey, outline = survey_model(spec)
    widest = max(weight.shape[0] for weight in survey.weights.values() if weight.split == 0)
    limits = choose_limits(
        config, spec, memory, gpu=device.type == "cuda", free=free_bytes(device), weights=survey.bytes, widest=widest
    )
    weights: WeightSource
    if config.load_format == "dummy":
        weights = RandomWeights(device)
    else:
        stored = list_tensors(source)
        twins = survey.twins(stored)
        stored = twins | stored  # of two tied tensors, a checkpoint may keep either
        survey.check(stored, outline.unused_tensors)
        if not all(same_values(stored[name], twin) for name, twin in twins.items()):
            # A fine-tune that trained its own output layer but kept the config; transformers unties it too.
            fields = replace(spec.fields, values={**spec.fields.values, "tie_word_embeddings": False})
            return load_runner(config, source, replace(spec, fields=fields), ops)
        weights = FileWeights(stored)
    kit = Kit(spec, memory, weights, ops or ops_for(device), OneRank(), device)
    try:
        return Runner(build_model(kit), kit, limits)
    except (torch.OutOfMemoryError, MemoryError):
        raise ConfigError(
            f"{device} ran out of memory while the model was loading; "
            "stop whatever else is using it, or lower mem_fraction_static."
        ) from None
