"""plait serves language models. Exports load on first use, so importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.config.spec import ModelSpec
    from plait.engine.engine import Engine
    from plait.protocol.errors import ConfigError, EngineError, PlaitError, RequestError

__version__ = "0.1.0"
__all__ = ["ConfigError", "Engine", "EngineError", "ModelSpec", "PlaitError", "RequestError"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    home = {"Engine": "engine.engine", "ModelSpec": "config.spec"}.get(name, "protocol.errors")
    return getattr(import_module(f"plait.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
