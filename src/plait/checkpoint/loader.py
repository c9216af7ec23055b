"""Takes a model of plait's own layers from its description and its checkpoint to the device."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from plait.checkpoint.contents import sort_out
from plait.checkpoint.files import list_tensors
from plait.checkpoint.layouts import usual_layout
from plait.checkpoint.packings import holds_packed
from plait.checkpoint.sources import FileWeights, RandomWeights, Survey, some_names
from plait.config.blueprint import Part
from plait.config.formats import Format
from plait.config.memory import MemoryPlan, plan_memory
from plait.config.spec import ModelSpec
from plait.layers.kit import Kit
from plait.layers.weights import WeightSource
from plait.models import Assistant, Model, build_model
from plait.ops import ops_for
from plait.protocol.errors import ConfigError
from plait.state.ranks import ALONE, Ranks

_LOG = logging.getLogger(__name__)


class Loader(Protocol):
    """Takes one model from its description to the device."""

    bytes: int
    table_bytes: int  # of lookup tables, which `bytes` leaves out
    replayable: bool  # whether graphs or tapes can hold it; known once it is built

    def open(self, device: torch.device) -> WeightSource | None:
        """Checks the checkpoint, which may correct `bytes`. None if two tensors differ that the config ties."""
        ...

    def build(self, kit: Kit) -> Any: ...


def survey_model(
    spec: ModelSpec, memory: MemoryPlan | None = None, formats: Mapping[str, Format] | None = None, ranks: Ranks = ALONE
) -> tuple[Survey, Model | Assistant]:
    """The model's weights, and an outline of it that holds no memory."""
    survey, nowhere = Survey(formats), torch.device("meta")
    kit = Kit(spec, memory or plan_memory(spec.layers, spec.dtype), survey, ops_for(nowhere), ranks, nowhere)
    return survey, build_model(kit)


class NativeLoader:
    replayable = True

    def __init__(self, part: Part, plan: MemoryPlan, ranks: Ranks, random: bool, gpu: bool) -> None:
        self._part, self._plan, self._ranks, self._random, self._gpu = part, plan, ranks, random, gpu
        self._take_stock(None)

    def _take_stock(self, formats: Mapping[str, Format] | None) -> None:
        self._survey, outline = survey_model(self._part.spec, self._plan, formats, self._ranks)
        self._unused, self.table_bytes = outline.unused_tensors, self._survey.table_bytes
        self.bytes = self._survey.bytes + self._gpu * self._survey.padding_bytes

    def open(self, device: torch.device) -> WeightSource | None:
        if self._random:
            return RandomWeights(device)
        source, spec, survey = self._part.source, self._part.spec, self._survey
        modules = [dense.name.removesuffix(".linear") for dense in spec.pooling.dense]
        stored = usual_layout(list_tensors(source, modules), spec.kin.renames)
        if spec.follows and stored.keys().isdisjoint(survey.weights):
            raise ConfigError(f"{source.name} has no multi-token prediction layer among its tensors; use NGRAM.")
        if any(own.twin and holds_packed(stored, own.twin) for own in survey.weights.values()):
            return None
        twins = survey.twins(stored)
        # Of two tied tensors, a checkpoint may keep either.
        contents = sort_out(twins | stored, survey.weights, spec.quantization)
        survey.check(contents, self._unused)
        if contents.formats is not None:
            self._take_stock(contents.formats)
            if not contents.formats and spec.quantization and spec.quantization.bits and not spec.follows:
                _LOG.warning("%s has no quantized weights, whatever its config says.", source.name)
            if widened := self._survey.widened:
                _LOG.warning("Kept in %s, since no kernel reads them packed: %s.", spec.dtype, some_names(widened))
        files = FileWeights(contents, self._survey.fills, device if device.type == "cuda" else None)
        pairs = ((stored.get(name, twin), twin, survey.weights[name]) for name, twin in twins.items())
        return (
            files
            if all(files.same_values(one, other, own.share(self._ranks)[0]) for one, other, own in pairs)
            else None
        )

    def build(self, kit: Kit) -> Any:
        return build_model(kit)
