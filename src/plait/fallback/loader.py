"""Has transformers build a model from plait's reading of its files."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from plait.checkpoint.contents import Contents
from plait.checkpoint.files import list_tensors, mismatched
from plait.checkpoint.sources import FileWeights, RandomWeights, some_names
from plait.config.blueprint import Part
from plait.config.installed import find_model_code
from plait.fallback.config import cleaned
from plait.fallback.model import Fallback
from plait.layers.kit import Kit
from plait.layers.weights import WeightSource
from plait.protocol.errors import ConfigError, cause_of


class FallbackLoader:
    table_bytes = 0
    replayable = False

    def __init__(self, part: Part, random: bool) -> None:
        self._part, self._random, self._dtype = part, random, getattr(torch, part.spec.dtype)
        with self._refusals():
            self._class, self._config = _model_class(part)
            with torch.device("meta"):
                self.bytes = sum(weight.nbytes for weight in self._untrained().parameters())

    def open(self, device: torch.device) -> WeightSource:
        return RandomWeights(device) if self._random else FileWeights(Contents(list_tensors(self._part.source)))

    def build(self, kit: Kit) -> Fallback:
        with self._refusals():
            if isinstance(kit.source, FileWeights):
                whole = self._trained(kit.source.views())
            else:
                gpu = kit.device.type == "cuda"
                with torch.random.fork_rng([kit.device] * gpu), kit.device:
                    (torch.cuda.manual_seed if gpu else torch.default_generator.manual_seed)(0)
                    whole = self._untrained()
            model = Fallback(kit, whole.to(kit.device).eval().requires_grad_(False))
        self.replayable = model.replayable and kit.device.type == "cuda"  # a tape holds only ops
        logging.getLogger(__name__).warning(
            "%s runs on transformers' layers, which is slower than a native family: %s.",
            self._part.source.name,
            self._part.fallback,
        )
        return model

    def _untrained(self) -> Any:
        return self._class._from_config(deepcopy(self._config), dtype=self._dtype, attn_implementation="eager")

    def _trained(self, tensors: dict[str, torch.Tensor]) -> Any:
        options = {"dtype": self._dtype, "attn_implementation": "eager", "output_loading_info": True}
        whole, report = self._class.from_pretrained(None, config=self._config, state_dict=tensors, **options)
        needs_head = self._part.spec.task == "generate"
        if missing := sorted(name for name in report["missing_keys"] if needs_head or "lm_head" not in name):
            raise mismatched(f"the checkpoint lacks {some_names(missing)}")
        if spare := sorted(name for name in report["unexpected_keys"] if "lm_head" not in name):
            raise mismatched(f"it has no place for the checkpoint's {some_names(spare)}")
        return whole

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        """Also keeps transformers' progress bars away."""
        bars = transformers.logging.is_progress_bar_enabled()
        if bars:
            transformers.logging.disable_progress_bar()
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # a model's code may raise anything
            reason = (
                error if isinstance(error, ConfigError) else f"it raised {type(error).__name__} ({cause_of(error)})"
            )
            raise ConfigError(
                f"The transformers fallback cannot serve {self._part.spec.architecture}: {str(reason).rstrip('.')}."
            ) from error
        finally:
            if bars:
                transformers.logging.enable_progress_bar()


def _model_class(part: Part) -> tuple[Any, Any]:
    """And its config. A checkpoint's own code gets this far only with trust_remote_code."""
    spec, code = part.spec, find_model_code(part.spec)
    assert code
    if spec.pooling.dense:
        raise ConfigError("its modules.json has Dense modules")
    if code.remote:
        part.source.fetch(["*.py"])
        kind = get_class_from_dynamic_module(code.remote, spec.folder)
    else:
        kind = getattr(transformers, spec.architecture)
    return kind, kind.config_class.from_dict(cleaned(spec.resolved, kind.config_class))
