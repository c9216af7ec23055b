"""Replicas and batch jobs on Ray, which is an optional extra. Exports load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.cluster.predictor import Predictor

__all__ = ["Predictor"]
_HOMES = {"Predictor": "predictor"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plait.cluster' has no attribute {name!r}")
    return getattr(import_module(f"plait.cluster.{_HOMES[name]}"), name)
