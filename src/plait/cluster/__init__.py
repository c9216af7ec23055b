"""Replicas and batch jobs on Ray, which is an optional extra. Its export loads on first use."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.cluster.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'plait.cluster' has no attribute {name!r}")
    from plait.cluster.predictor import Predictor

    return Predictor
